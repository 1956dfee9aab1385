"""A batch of plain Gymnasium environments, each episode with its own seed."""

from math import isfinite
from typing import Any

import gymnasium as gym
import numpy as np

from trimtab.envs import restoring
from trimtab.envs.batch import EnvBatch
from trimtab.envs.interface import Interface, Reader, episode_seed, reset, unpack_step
from trimtab.envs.restoring import Recording
from trimtab.envs.rollout import Rollout
from trimtab.envs.scenarios import Shuffled
from trimtab.envs.task import Task
from trimtab.errors import TrimtabError
from trimtab.spaces.layout import Arrays


class Probe:
    """A batch's first environment. The driver may look at its first reset, which then is not repeated."""

    def __init__(self, task: Task, seed: int, batch: int | None = None) -> None:
        self.task, self.seed, self.env = task, seed, task.make(batch)
        self.first_reset: tuple[Any, dict[str, Any]] | None = None

    def interface(self) -> Interface:
        def first_reset(env: Any, *_: Any) -> tuple[Any, dict[str, Any]]:
            options = None if scenarios is None else {"scenario": Shuffled(scenarios, self.seed)[0]}
            self.first_reset = reset(env, episode_seed(self.seed, "env", 0, 0), options)
            return self.first_reset

        scenarios = self.task.scenarios("train" if self.task.splits else None)
        return Interface.of(self.env, reset=first_reset if isinstance(self.env, gym.Env) else reset)


class PlainEnvs(EnvBatch):
    def __init__(
        self, task: Task, reader: Reader, seed: int, indices: range, total: int, probe: Probe
    ) -> None:
        super().__init__(task, reader, seed, indices)
        first, self.first_reset = probe.env, probe.first_reset
        self.envs = [first] + [task.make() for _ in indices[1:]]
        self.total = total
        self.scenarios = Shuffled(task.splits["train"], seed) if task.splits else None
        self.episodes = [-1] * self.size
        self.recordings = [Recording() for _ in indices]
        self.saves_itself = restoring.saves_itself(first)
        # Other wrappers' state is hidden; replay rebuilds it, from the state that the episode began with.
        self.restores_directly = self.saves_itself and restoring.wrappers_are_known(first)
        self.opening_states: list[Any] = [None] * self.size
        self.discrete = isinstance(reader.actions.space, gym.spaces.Discrete)

    def start(self) -> None:
        for i in range(self.size):
            self._start_fresh(i)

    def _start_fresh(self, i: int) -> None:
        self.logs[i].take()
        try:
            self._next_episode(i, self.current, i)
        except TrimtabError as error:
            self.fail(i, error)
        self.check(self.current, i, i)
        self.recordings[i] = Recording()
        self.recordings[i].see({name: array[i] for name, array in self.current.items()})

    def _reset(self, i: int) -> tuple[Any, dict[str, Any]]:
        index, episode = self.indices[i], self.episodes[i]
        done, self.first_reset = self.first_reset, None
        if done and index == episode == 0:
            return done
        options = {"scenario": self.scenarios[episode * self.total + index]} if self.scenarios else None
        return reset(self.envs[i], episode_seed(self.seed, "env", index, episode), options)

    def _next_episode(self, i: int, arrays: Arrays, index: Any) -> None:
        self.episodes[i] += 1
        # Before its first reset, an environment is as new, and its `state_dict` may not work yet.
        if self.saves_itself and self.episodes[i]:
            self.opening_states[i] = restoring.own_state(self.envs[i])
        observation, info = self._reset(i)
        self.reader.write(arrays, index, observation, self.reader.mask_of(self.envs[i], info))
        self.logs[i].add(info.get("log"))

    def _actions(self, rollout: Rollout, t: int) -> Any:
        if self.discrete:
            return rollout.actions["action"][t].tolist()
        if not self.reader.actions.nested and rollout.actions["action"].ndim > 2:
            return rollout.actions["action"][t].copy()
        return [self.reader.actions.item(rollout.actions, (t, i)) for i in range(self.size)]

    def step(self, rollout: Rollout, t: int) -> bool:
        self.steps_taken += 1
        reader, shape = self.reader, self.reader.simple_shape
        row = rollout.inputs["observation"][t + 1] if shape is not None else None
        rewards, ended = [], False
        try:
            for i, (env, action) in enumerate(zip(self.envs, self._actions(rollout, t), strict=True)):
                result = env.step(action)
                try:
                    observation, reward, terminated, truncated, info = result
                    ordinary = (
                        terminated is truncated is False and isinstance(reward, float) and isfinite(reward)
                    )
                except (TypeError, ValueError):
                    ordinary = False
                if not ordinary:
                    observation, reward, terminated, truncated, info = unpack_step(result)
                rewards.append(reward)
                if info:
                    if "log" in info:
                        self.logs[i].add(info["log"])
                    if "action_mask" in info:
                        reader.require_masks()
                if terminated or truncated:
                    ended = True
                    rollout.terminated[t, i], rollout.truncated[t, i] = terminated, not terminated
                    reader.write(rollout.finals, (t, i), observation, reader.mask_of(env, info), final=True)
                    if self.logs[i].entries:
                        self.finished_logs.append(self.logs[i].take())
                    self._next_episode(i, rollout.inputs, (t + 1, i))
                elif row is not None and type(observation) is np.ndarray and observation.shape == shape:
                    row[i] = observation
                else:
                    reader.write(rollout.inputs, (t + 1, i), observation, reader.mask_of(env, info))
        except TrimtabError as error:
            self.fail(i, error)
        rollout.rewards[t] = rewards
        if ended:
            for j in np.flatnonzero(rollout.terminated[t] | rollout.truncated[t]).tolist():
                self.check(rollout.finals, (t, j), j)
        self.check(rollout.inputs, t + 1)
        return ended

    def finish(self, rollout: Rollout) -> None:
        super().finish(rollout)
        if not self.task.replayable:
            return
        for i, ended in enumerate(rollout.ended.T):
            start = int(np.flatnonzero(ended)[-1]) + 1 if ended.any() else 0
            if start:
                self.recordings[i] = Recording()
            seen = {name: rollout.inputs[name][start or 1 :, i] for name in self.current}
            self.recordings[i].see(seen | {"#reward": rollout.rewards[start:, i]})
            self.recordings[i].add({name: array[start:, i] for name, array in rollout.actions.items()})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "episodes": list(self.episodes),
            "recordings": [recording.state_dict() for recording in self.recordings],
            "opening": list(self.opening_states),
            "own": [restoring.own_state(env) if self.restores_directly else None for env in self.envs],
        }

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        super().load_state_dict(state)
        self.episodes = list(state["episodes"])
        self.opening_states = list(state["opening"])
        self.recordings = [Recording(**recording) for recording in state["recordings"]]
        fresh = {i: reason for i in range(self.size) if (reason := self._restore(i, state["own"][i]))}
        for i in fresh:
            self._start_fresh(i)
        return fresh

    def _restore(self, i: int, own: Any) -> str | None:
        """Bring an environment back to where it was, or say why that cannot be done."""
        env, opening = self.envs[i], self.opening_states[i]
        if opening:
            self._reset(i)  # Its `load_state_dict` may need what a reset sets up.
            restoring.load_own_state(env, opening)
        start = self._reset(i) if own or self.task.replayable else None
        # A state that the episode's steps left unchanged holds only what outlives episodes.
        if own and not (self.recordings[i].length and restoring.same_state(own, restoring.own_state(env))):
            restoring.load_own_state(env, own)
            return None
        if start is None:
            return "the task is marked as not replayable"
        return self.recordings[i].replay(env, self.reader, *start)

    def close(self) -> None:
        for env in self.envs:
            self.task.release(env)
