"""Random legal actions in an environment that is stepped just as training steps it."""

import time
from contextlib import ExitStack

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from trimtab.envs.batch import EnvBatch
from trimtab.envs.interface import Reader
from trimtab.envs.masks import MASK
from trimtab.envs.plain import PlainEnvs, Probe
from trimtab.envs.rollout import Rollout
from trimtab.envs.task import Task
from trimtab.envs.vector import VectorEnvs
from trimtab.spaces.batches import bounds
from trimtab.spaces.layout import Arrays, Layout

_ROLLOUT_STEPS = 10


class Player(ExitStack):
    """One new environment of a task, always with the same seed. Leaving the `with` block closes it."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        if task.splits:
            task = Task(task.make_env, train=next(iter(task.splits.values())), env_args=task.env_args)
        self.options = {"scenario": task.splits["train"][0]} if task.splits else None
        probe = Probe(task, 0)
        env = probe.env
        self.callback(task.release, env)
        self.batched = isinstance(env, VectorEnv)
        interface = probe.interface()
        leaves = Layout(interface.action_space, "action").leaves.values()
        self.reader = Reader(interface, [size for leaf in leaves for size in _choice_sizes(leaf.space)])
        self.envs: EnvBatch = (
            VectorEnvs(task, self.reader, 0, range(env.num_envs), env)
            if self.batched
            else PlainEnvs(task, self.reader, 0, range(1), 1, probe)
        )
        self.envs.start()
        self.seconds = 0.0
        self._rng = np.random.default_rng(0)

    def play(self, actions: Arrays | None = None) -> Rollout:
        """A few steps, with these actions or else random ones."""
        shape = (_ROLLOUT_STEPS, self.envs.size)
        rollout = Rollout(
            inputs=self.reader.allocate(_ROLLOUT_STEPS + 1, self.envs.size),
            finals=self.reader.allocate(*shape),
            actions=actions or self.reader.actions.allocate(*shape),
            samples=np.empty((*shape, 0)),
            outputs=np.empty((*shape, 0)),
            rewards=np.zeros(shape),
            terminated=np.zeros(shape, np.bool_),
            truncated=np.zeros(shape, np.bool_),
            valid=np.ones(shape, np.bool_),
        )
        for name, array in self.envs.current.items():
            rollout.inputs[name][0] = array
        for t in range(_ROLLOUT_STEPS):
            if actions is None:
                row = {name: array[t] for name, array in rollout.inputs.items()}
                for name, array in legal_actions(self.reader, row, self._rng).items():
                    rollout.actions[name][t] = array
            started = time.perf_counter()
            self.envs.step(rollout, t)
            self.seconds += time.perf_counter() - started
        self.envs.finish(rollout)
        self.envs.finished_logs.clear()
        return rollout

    def follow(self, leader: "Player", rollouts: int) -> str | None:
        """Repeat what the leader does, and say what first comes out differently, if anything."""
        for _ in range(max(rollouts, 1)):
            theirs = leader.play()
            try:
                ours = self.play(theirs.actions)
            except Exception as error:  # Once it strays, the leader's action may well be illegal.
                return f"one copy raised {type(error).__name__}"
            for name, leaf in self.reader.observations.leaves.items():
                if leaf.numeric and not np.array_equal(ours.inputs[name], theirs.inputs[name]):
                    return f"the {self.reader.observations.describe(name)} differs"
            if not np.array_equal(ours.rewards, theirs.rewards):
                return "the reward differs"
            if not np.array_equal(ours.ended, theirs.ended):
                return "episodes end at different steps"
        return None


def legal_actions(reader: Reader, row: Arrays, rng: np.random.Generator) -> Arrays:
    """A random action for each observation of the row, within its mask."""
    size = len(next(iter(row.values())))
    actions, start = reader.actions.allocate(size), 0
    for name, leaf in reader.actions.leaves.items():
        low, high = (bound.astype(np.float64) for bound in bounds(leaf.space))
        if isinstance(leaf.space, spaces.Box):
            # Environments often write the largest float where they mean "no bound".
            bounded = (low > -1e18) & (high < 1e18)
            near = np.clip(0, low, high)
            ends = np.where(bounded, low, near - 1), np.where(bounded, high, near + 1)
            values = rng.uniform(*ends, (size, *leaf.shape)).clip(low, high)
            actions[name][...] = values if leaf.dtype.kind == "f" else values.round()
            continue
        choices = []
        for count in _choice_sizes(leaf.space):
            legal = row[MASK][:, start : start + count] if MASK in row else True
            choices.append((rng.random((size, count)) + legal).argmax(-1))
            start += count
        actions[name][...] = low + np.stack(choices, -1).reshape(size, *leaf.shape)
    return actions


def _choice_sizes(space: spaces.Space) -> list[int]:
    if isinstance(space, spaces.Box):
        return []
    low, high = bounds(space)
    return np.ravel(high - low + 1).tolist()
