"""Pure maths on arrays: returns, advantages and running moments."""

from trimtab.functional.estimators import discounted_return, gae, td0, td1, td_lambda, vtrace

__all__ = ["discounted_return", "gae", "td0", "td1", "td_lambda", "vtrace"]
