"""A Gymnasium VectorEnv as a batch, in any of the three autoreset modes."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import iterate

from trimtab.envs.batch import EnvBatch
from trimtab.envs.builtin.batched import BatchedEnv
from trimtab.envs.interface import Reader, all_finite, call_action_masks, episode_seed
from trimtab.envs.rollout import Rollout
from trimtab.envs.task import Task
from trimtab.errors import TrimtabError
from trimtab.spaces.layout import Arrays


class _CopiesFinal(gym.Wrapper):
    """SyncVectorEnv keeps a last observation without copying it, and the reset may overwrite it."""

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        return copy.deepcopy(result) if result[2] or result[3] else result


class VectorEnvs(EnvBatch):
    def __init__(self, task: Task, reader: Reader, seed: int, indices: range, env: VectorEnv) -> None:
        super().__init__(task, reader, seed, indices)
        self.env: Any = env
        # Gymnasium's own classes share one metadata dict, so their attribute is the one to trust.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self.mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        if self.mode is AutoresetMode.SAME_STEP and isinstance(env.unwrapped, SyncVectorEnv):
            env.unwrapped.envs = [_CopiesFinal(part) for part in env.unwrapped.envs]
        self.resetting = np.zeros(self.size, np.bool_)
        self.starts = 0
        # A built-in environment, neither wrapped nor overridden, needs no checks and no copies.
        self.built_in = type(env).step is BatchedEnv.step
        self.shape = None if reader.simple_shape is None else (self.size, *reader.simple_shape)

    def start(self, seeds: list[int] | None = None) -> None:
        seeds = seeds or [episode_seed(self.seed, "env", index, self.starts) for index in self.indices]
        self.starts += 1
        inner = self.env.unwrapped
        takes_list = isinstance(inner, SyncVectorEnv | AsyncVectorEnv) or hasattr(inner, "state_dict")
        observations, info = self.env.reset(seed=seeds if takes_list else seeds[0])
        self.resetting[:] = False
        for log in self.logs:
            log.take()
        self._write(self.current, (), observations, info)
        self._log(info, range(self.size))
        self.check(self.current, ...)

    def step(self, rollout: Rollout, t: int) -> bool:
        self.steps_taken += 1
        if self.built_in:
            return self._step_built_in(rollout, t)
        actions = self.reader.actions.unflatten({name: a[t].copy() for name, a in rollout.actions.items()})
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        rewards, terminated, truncated = np.asarray(rewards), np.asarray(terminated), np.asarray(truncated)
        if not rewards.shape == terminated.shape == truncated.shape == (self.size,):
            for name, values in (("reward", rewards), ("terminated", terminated), ("truncated", truncated)):
                if values.shape != (self.size,):
                    self.fail(None, f"{name} has shape {values.shape}, and should have {(self.size,)}.")
        rollout.rewards[t] = rewards
        ended = np.logical_or(terminated, truncated)
        if self.mode is AutoresetMode.NEXT_STEP:
            # The step after an episode's end only resets: pass it on as an empty episode of its own.
            holes, self.resetting = self.resetting, ended & ~self.resetting
            rollout.valid[t], rollout.rewards[t, holes] = ~holes, 0
            terminated, ended = np.logical_or(terminated, holes), ended | holes
        if not all_finite(rollout.rewards[t]):
            culprit = np.argmin(np.isfinite(rollout.rewards[t]))
            self.fail(culprit, f"reward is {rollout.rewards[t, culprit]}.")
        finished = ended.nonzero()[0].tolist()
        if finished:
            rollout.terminated[t] = terminated
            rollout.truncated[t] = ended & ~rollout.terminated[t]
            self._end_episodes(rollout, t, observations, info, finished, ended)
        else:
            self._write(rollout.inputs, (t + 1,), observations, info)
            self._log(info, range(self.size))
        self.check(rollout.inputs, t + 1)
        return bool(finished)

    def _step_built_in(self, rollout: Rollout, t: int) -> bool:
        terminated, truncated = rollout.terminated[t], rollout.truncated[t]
        actions, observations = rollout.actions["action"][t], rollout.inputs["observation"][t + 1]
        finals = rollout.finals["observation"][t]
        if ended := self.env.step_into(
            actions, observations, rollout.rewards[t], terminated, truncated, finals
        ):
            truncated[terminated] = False
        return ended

    def _end_episodes(
        self, rollout: Rollout, t: int, observations: Any, info: dict, finished: list[int], ended: np.ndarray
    ) -> None:
        if self.mode is AutoresetMode.SAME_STEP:
            if "final_obs" not in info:
                self.fail(None, "it resets in the same step, but gave no info['final_obs'].")
            final_info = info.get("final_info", {})
            for i in finished:
                final = info["final_obs"][i]
                if type(final) is np.ndarray and final.shape == self.reader.simple_shape:
                    rollout.finals["observation"][t, i] = final
                else:
                    mask = _info_of(final_info, i).get("action_mask")
                    self._write_one(rollout.finals, (t,), i, final, mask, final=True)
            self._log(final_info, finished)
            self._close_logs(finished)
            self._write(rollout.inputs, (t + 1,), observations, info)
            self._log(info, range(self.size))
        else:
            over = ended & rollout.valid[t]
            self._write(rollout.inputs, (t + 1,), observations, info, over)
            for name in self.current:
                rollout.finals[name][t] = rollout.inputs[name][t + 1]
            self._log(info, range(self.size))
            self._close_logs(over.nonzero()[0].tolist())
        for i in finished:
            self.check(rollout.finals, (t, i), i)
        if self.mode is AutoresetMode.DISABLED:
            observations, info = self.env.reset(options={"reset_mask": ended.copy()})
            self._write(rollout.inputs, (t + 1,), observations, info, only=finished)
            self._log(info, finished)

    def _write(
        self,
        arrays: Arrays,
        row: tuple[int, ...],
        observations: Any,
        info: dict,
        final: np.ndarray | None = None,
        only: list[int] | None = None,
    ) -> None:
        if self.shape is not None and only is None:
            observations = np.asarray(observations)
            if observations.shape != self.shape:
                self.fail(None, f"observation has shape {observations.shape}, not {self.shape}.")
            arrays["observation"][row] = observations
            return
        each = list(iterate(self.env.observation_space, observations))
        if len(each) != self.size:
            self.fail(None, f"it gave {len(each)} observations for {self.size} environments.")
        masks = call_action_masks(self.env) if self.reader.mask_source == "method" else None
        for i in only or range(self.size):
            mask = _info_of(info, i).get("action_mask") if masks is None else masks[i]
            self._write_one(arrays, row, i, each[i], mask, final is not None and final[i])

    def _write_one(
        self, arrays: Arrays, row: tuple, i: int, observation: Any, mask: Any, final: bool
    ) -> None:
        try:
            self.reader.write(arrays, (*row, i), observation, mask, final)
        except TrimtabError as error:
            self.fail(i, error)

    def _log(self, info: dict, which: Any) -> None:
        if "action_mask" in info:
            self.reader.require_masks()
        if "log" in info:
            for i in which:
                self.logs[i].add(_info_of(info, i).get("log"))

    def _close_logs(self, which: list[int]) -> None:
        self.finished_logs += [self.logs[i].take() | {"#env": i} for i in which if self.logs[i].entries]

    def state_dict(self) -> dict[str, Any]:
        own = copy.deepcopy(self.env.state_dict()) if hasattr(self.env, "state_dict") else None
        return super().state_dict() | {"starts": self.starts, "resetting": self.resetting.copy(), "own": own}

    def load_state_dict(self, state: dict[str, Any]) -> dict[int, str]:
        self.starts = state["starts"]
        if state["own"] is None:
            self.steps_taken = state["steps_taken"]
            self.starts = self.steps_taken + 1  # Seeds that no earlier start has used.
            self.start()
            return dict.fromkeys(range(self.size), "a VectorEnv without state_dict cannot be replayed")
        self.start()
        self.env.load_state_dict(copy.deepcopy(state["own"]))
        self.starts, self.resetting = state["starts"], state["resetting"].copy()
        return super().load_state_dict(state)

    def close(self) -> None:
        self.task.release(self.env)


def _info_of(info: dict, i: int) -> dict[str, Any]:
    """One environment's part of the keys we read from a batched info. "_key" says who has "key"."""

    def part(batch: dict, keys: Any) -> dict[str, Any]:
        present = (key for key in keys if key in batch and (f"_{key}" not in batch or batch[f"_{key}"][i]))
        return {key: value_of(batch[key]) for key in present}

    def value_of(batch: Any) -> Any:
        if isinstance(batch, dict):
            return part(batch, [key for key in batch if not str(key).startswith("_")])
        return batch[i]

    return part(info, ("log", "action_mask"))
