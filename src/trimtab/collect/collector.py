"""The collector: a policy acting in a batch of environments, one rollout at a time."""

import dataclasses
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import numpy as np

from trimtab.collect.actor import Actor, Exploration, blank_rollout
from trimtab.data.rollout import Rollout
from trimtab.devices import fetch, put
from trimtab.envs.base import Envs
from trimtab.envs.interface import all_finite
from trimtab.errors import TrimtabError
from trimtab.functional.moments import running_returns
from trimtab.metrics.metrics import Metrics
from trimtab.policies.look_back import LookBack
from trimtab.policies.policy import MEMORY, Policy
from trimtab.spaces.layout import Arrays

BAD_ACTION = "The policy chose a NaN or infinite action. Check your network and transforms."


class Collector:
    def __init__(self, envs: Envs, policy: Policy, actor: Actor, metrics: Metrics) -> None:
        self.envs, self.policy, self.actor, self.metrics = envs, policy, actor, metrics
        self.history = bool(policy.transforms.history)
        self.current = self._allocate_inputs(envs.size)
        self.look_back = LookBack(policy, envs.size)
        self.returns, self.lengths = np.zeros(envs.size), np.zeros(envs.size)
        self.started = False
        self.episodes = 0
        """How many ended in the latest rollout."""
        self._rollouts: tuple[Rollout, Rollout] | None = None

    def _allocate_inputs(self, *batch_shape: int) -> Arrays:
        return self.envs.reader.allocate(*batch_shape) | {
            name: np.zeros((*batch_shape, *(space.shape or ())), space.dtype)
            for name, space in self.policy.input_spaces.items()
        }

    def _allocate(self, steps: int) -> tuple[Rollout, Rollout]:
        """The rollout, and the environments' view of it, which differs with history or with lessons."""
        size = steps, self.envs.size
        inputs, finals = self._allocate_inputs(steps + 1, self.envs.size), self._allocate_inputs(*size)
        rollout = blank_rollout(self.policy, inputs, finals, size)
        own: dict[str, Any] = {}
        if self.history:
            raw = self.envs.reader.allocate
            own |= {"inputs": raw(steps + 1, self.envs.size), "finals": raw(*size)}
        if self.envs.lessons:
            own |= {"rewards": rollout.rewards.copy(), "terminated": rollout.terminated.copy()}
        return rollout, dataclasses.replace(rollout, **own)

    def rows(
        self, steps: int, number: int, exploration: Exploration, stride: int
    ) -> Iterator[tuple[Rollout, int, int]]:
        """The run's rollout with this number, each time that it has `stride` new rows, with their range."""
        envs, actor, lessons = self.envs, self.actor, self.envs.lessons
        rollout, raw = self._begin(steps, number, exploration)
        recurrent, env_seconds = self.policy.recurrent, 0.0
        loops = envs.loops and not (recurrent or self.history)
        for start in range(0, steps, stride):
            stop = min(start + stride, steps)
            looped = loops and (acting := actor.loop(start)) and envs.run(acting, raw, start, stop)
            for t in () if looped else range(start, stop):
                actor.act(t)
                began = perf_counter()
                any_ended = envs.step(raw, t)
                env_seconds += perf_counter() - began
                if lessons:
                    any_ended |= lessons.draw(raw, rollout, t, envs.call)
                if self.history:
                    self._look_back(rollout, raw, t)
                if any_ended and recurrent:
                    ended = rollout.terminated[t] | rollout.truncated[t]
                    rollout.finals[MEMORY][t] = rollout.inputs[MEMORY][t + 1]
                    rollout.inputs[MEMORY][t + 1, ended] = 0
            if not all_finite(rollout.samples[start:stop]):
                raise TrimtabError(BAD_ACTION)
            yield rollout, start, stop
        self._finish(rollout, raw, env_seconds)

    def _begin(self, steps: int, number: int, exploration: Exploration) -> tuple[Any, Any]:
        envs = self.envs
        if not self.started:
            envs.start()
            self._open_episodes(list(range(envs.size)))
        if self._rollouts is None or len(self._rollouts[0].rewards) != steps:
            self._rollouts = self._allocate(steps)
        rollout, raw = self._rollouts
        for columns, current in ((raw.inputs, envs.current), (rollout.inputs, self.current)):
            for name, array in current.items():
                columns[name][0] = put(array, self.policy.device) if envs.resident else array
        raw.terminated[:] = raw.truncated[:] = False
        self.actor.begin(rollout, envs.policy_noise(self.policy.distribution, steps, number))
        self.actor.explore(exploration)
        envs.open(raw)
        return rollout, raw

    def _finish(self, rollout: Rollout, raw: Rollout, env_seconds: float) -> None:
        self.envs.finish(raw)
        for name, array in self.current.items():
            array[...] = fetch(rollout.native.inputs[name][-1])
        self._log(raw, env_seconds)

    def _first_inputs(self, raw: Arrays, which: Any) -> Arrays:
        return self.look_back.start({name: array[which] for name, array in raw.items()}, which)

    def _open_episodes(self, which: list[int]) -> None:
        self.started = True
        self.returns[which] = self.lengths[which] = 0
        first = self._first_inputs(self.envs.current, which)
        for name, array in self.current.items():
            array[which] = first.get(name, 0)

    def _look_back(self, rollout: Rollout, raw: Rollout, t: int) -> None:
        ended = np.flatnonzero(rollout.terminated[t] | rollout.truncated[t])
        following = {name: array[t + 1] for name, array in raw.inputs.items()}
        successors = {name: array.copy() for name, array in following.items()}
        for name, array in successors.items():
            array[ended] = raw.finals[name][t, ended]
        inputs = self.look_back.advance(successors, rollout.samples[t], rollout.rewards[t])
        for name, array in inputs.items():
            rollout.inputs[name][t + 1] = array
            rollout.finals[name][t, ended] = array[ended]
        if len(ended):
            for name, array in self._first_inputs(following, ended).items():
                rollout.inputs[name][t + 1, ended] = array

    def _log(self, rollout: Rollout, env_seconds: float) -> None:
        ended = rollout.ended
        returns = running_returns(rollout.rewards, ended, self.returns, 1.0)
        lengths = running_returns(rollout.valid.astype(np.float64), ended, self.lengths, 1.0)
        finished = ended & rollout.valid
        self.episodes = int(finished.sum())
        if self.episodes:
            self.metrics.log_many("episode/return", returns[finished])
            self.metrics.log_many("episode/length", lengths[finished])
        for log in self.envs.take_logs():
            for key, value in log.items():
                if isinstance(value, float):
                    self.metrics.log(f"env/{key}", value)
                elif isinstance(value, np.ndarray):
                    self.metrics.log_many(f"env/{key}", value)
        self.metrics.log("time/env", env_seconds, reduce="max")

    def state_dict(self) -> dict[str, Any] | None:
        if not self.started:
            return None
        return {
            "envs": self.envs.state_dict(),
            "current": {name: array.copy() for name, array in self.current.items()},
            "past": {name: array.copy() for name, array in self.look_back.past.items()},
            "returns": self.returns.copy(),
            "lengths": self.lengths.copy(),
        }

    def load_state_dict(self, state: dict[str, Any] | None) -> dict[int, str]:
        """Returns the run's environments that had to start a fresh episode, each with the reason."""
        if state is None:
            return {}
        self.started = True
        self.current, self.look_back.past = (
            {k: v.copy() for k, v in state[part].items()} for part in ("current", "past")
        )
        self.returns, self.lengths = state["returns"].copy(), state["lengths"].copy()
        if fresh := self.envs.load_state_dict(state["envs"]):
            self._open_episodes(list(fresh))
        return {self.envs.indices[i]: reason for i, reason in fresh.items()}
