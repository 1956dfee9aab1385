"""What data looks like: nested Gymnasium spaces, and batches of them as one array per leaf."""

from trimtab.spaces.batches import check, contains, sample, zeros
from trimtab.spaces.layout import NonTensor

__all__ = ["NonTensor", "check", "contains", "sample", "zeros"]
