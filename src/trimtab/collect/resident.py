"""Collecting from environments that work in tensors: within a rollout, nothing is read on the host."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.collect.actor import Exploration
from trimtab.collect.collector import BAD_ACTION, Collector
from trimtab.compute.step import Tensors
from trimtab.data.rollout import Rollout, mapped, on_host
from trimtab.devices import fetch, put, put_all
from trimtab.envs.masks import MASK
from trimtab.errors import TrimtabError
from trimtab.policies.policy import MEMORY


class ResidentCollector(Collector):
    """Episodes end by selecting, never by branching, and rows are checked once they are all there."""

    def _allocate(self, steps: int) -> tuple[Rollout, Rollout]:
        rollout, raw = super()._allocate(steps)
        if MASK in raw.inputs:  # No transform changes it.
            raw.inputs[MASK], raw.finals[MASK] = rollout.inputs[MASK], rollout.finals[MASK]
        there: dict[int, Tensor] = {}

        def once(array: np.ndarray) -> Tensor:
            """The two share most of their arrays."""
            if id(array) not in there:
                there[id(array)] = put(array, self.policy.device)
            return there[id(array)]

        return mapped(rollout, once), mapped(raw, once)

    def rows(
        self, steps: int, number: int, exploration: Exploration, stride: int
    ) -> Iterator[tuple[Rollout, int, int]]:
        envs, actor, device = self.envs, self.actor, self.policy.device
        rollout, raw = self._begin(steps, number, exploration)
        past, env_seconds = put_all(self.look_back.past, device), 0.0
        # To learn between steps, the host would have to wait for each.
        stride = stride if device.type == "cpu" else steps
        for start in range(0, steps, stride):
            stop = min(start + stride, steps)
            for t in range(start, stop):
                actor.act(t)
                began = perf_counter()
                envs.write_step(raw, t)
                env_seconds += perf_counter() - began
                if self.history:
                    past = self._remember(rollout, raw, t, past)
                if self.policy.recurrent:
                    rollout.finals[MEMORY][t] = memory = rollout.inputs[MEMORY][t + 1]
                    memory.masked_fill_((raw.terminated[t] | raw.truncated[t])[:, None], 0)
            if not (chose_well := rollout.samples[start:stop].isfinite().flatten(1).all(1)).all():
                # A fault of the environment's in an earlier row would be the cause.
                envs.check_rows(raw, start, start + int(fetch(chose_well).argmin()))
                raise TrimtabError(BAD_ACTION)
            envs.check_rows(raw, start, stop)
            yield (seen := on_host(rollout)), start, stop
        self.look_back.past = {name: fetch(tensor).copy() for name, tensor in past.items()}
        self._finish(seen, on_host(raw) if self.history else seen, env_seconds)

    def _remember(self, rollout: Any, raw: Any, t: int, past: Tensors) -> Tensors:
        """Fill in the inputs after row t, as an episode goes on and as one begins. Returns the new `past`."""
        transforms, ended = self.policy.transforms, raw.terminated[t] | raw.truncated[t]

        def select(if_ended: Tensors, otherwise: Tensors) -> Tensors:
            return {
                name: torch.where(ended.view(-1, *[1] * (value.ndim - 1)), if_ended[name], value)
                for name, value in otherwise.items()
            }

        following = {name: column[t + 1] for name, column in raw.inputs.items() if name != MASK}
        successors = select({name: raw.finals[name][t] for name in following}, following)
        past = past | {"#action": self.policy.distribution.encode(rollout.samples[t])}
        blank = {name: torch.zeros_like(tensor) for name, tensor in past.items()}
        reached, going_on = transforms.remember(successors, past, raw.rewards[t].float())
        first, beginning = transforms.remember(following, blank, raw.rewards[t].float())
        for name, value in select(first, reached).items():
            rollout.inputs[name][t + 1], rollout.finals[name][t] = value, reached[name]
        return select(blank | beginning, past | going_on)
