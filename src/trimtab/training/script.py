"""What a script did to its run between two fits, so that a script that starts over does none of it twice."""

import copy
from collections.abc import Callable
from typing import Any

from trimtab.envs.digests import digest
from trimtab.errors import TrimtabError, notify
from trimtab.storage import check_storable


class Script:
    """A stage begins with each fit that trains, and holds that budget and the deeds up to the next one."""

    def __init__(self) -> None:
        self.stages: list[dict[str, Any]] = [{"budget": None, "deeds": []}]
        # How far this process has come through them.
        self.stage = self.deed = 0

    @property
    def in_the_past(self) -> bool:
        """Whether the script is at a fit that the run has left behind."""
        return 0 < self.stage < len(self.stages) - 1

    def fit_begins(self, budget: list[float | None], spent: bool) -> bool:
        """True if a callback stopped this fit, and the run has gone on since."""
        known = [stage["budget"] for stage in self.stages[self.stage + 1 :]]
        if known[:1] != [budget]:
            if spent:
                return False
            self.run_goes_on()
            self.stages.append({"budget": budget, "deeds": []})
        self.stage, self.deed = self.stage + 1, 0
        return self.stages[self.stage].get("stopped", False) and self.in_the_past

    def fit_was_stopped(self) -> None:
        self.stages[self.stage]["stopped"] = True

    def run_goes_on(self) -> None:
        """What an earlier script did beyond this point will not come again."""
        del self.stages[self.stage + 1 :], self.stages[self.stage]["deeds"][self.deed :]

    def once(self, what: str, details: Any, steps: int, do: Callable[[], Any]) -> Any:
        """Do it, unless the run holds it already. Then the result is the one that it had."""
        deeds, mark = self.stages[self.stage]["deeds"], digest(details)
        if self.deed < len(deeds) and (deed := deeds[self.deed])["mark"] == mark:
            self.deed += 1
            notify(f"{what} was done at step {deed['steps']:,}, and is not repeated.")
            return copy.deepcopy(deed["result"])
        if self.in_the_past:
            notify(f"{what} is left out: it follows a fit that this run has gone beyond.")
            return None
        if earlier := [deed for deed in deeds[self.deed :] if deed.get("what") == what]:
            notify(
                f"{what} has other values than at step {earlier[0]['steps']:,}, so it is done now, at step "
                f"{steps:,}. If the script works them out from the present ones, each restart compounds them."
            )
        result = do()
        deeds[self.deed :] = [{"what": what, "mark": mark, "steps": steps, "result": _if_storable(result)}]
        self.deed += 1
        return result

    def state_dict(self) -> list[dict[str, Any]]:
        return self.stages

    def load_state_dict(self, stages: list[dict[str, Any]]) -> None:
        self.stages = stages


def _if_storable(result: Any) -> Any:
    try:
        check_storable(result, "")
    except TrimtabError:
        return None
    return copy.deepcopy(result)
