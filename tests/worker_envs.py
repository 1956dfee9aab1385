"""Environments and transforms for tests of workers. Workers import this module, so it stays light."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

import trimtab as tt


class Troubled(gym.Wrapper):
    """CartPole, whose 5th step after a file appears in `folder` does what the file's name says, once."""

    def __init__(self, folder):
        super().__init__(gym.make("CartPole-v1"))
        self.folder, self.countdown = Path(folder), 5

    def step(self, action):
        for order in [*self.folder.glob("*.any"), *self.folder.glob(f"*.{os.getpid()}")]:
            self.countdown -= 1
            if self.countdown == 0:
                self.countdown = 5
                try:
                    order.rename(order.with_suffix(".taken"))
                except FileNotFoundError:  # Another worker was first.
                    continue
                getattr(self, order.stem)()
        *result, _ = super().step(action)
        return *result, {"log": {"pushes": (int(action), "sum"), "position": float(result[0][0])}}

    @property
    def process(self):
        return os.getpid()

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hang(self):
        time.sleep(600)

    def hold_the_gil(self):
        self.child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        (self.folder / "held").touch()
        ctypes.PyDLL(None).sleep(600)

    def explode(self):
        raise ZeroDivisionError("the pole broke")


def order(folder, name, pid="any"):
    (folder / f"{name}.{pid}").touch()


def wait_for(condition, seconds=240):
    until = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.05)


class Scenario(gym.Env):
    """Lasts as many steps as its scenario says, with random observations in two fields, and a note."""

    observation_space = spaces.Dict(
        near=spaces.Box(-np.inf, np.inf, (2,)), far=spaces.Box(-np.inf, np.inf, (1,)), note=tt.NonTensor()
    )
    action_space = spaces.Box(-1, 1, (1,))

    def _observe(self):
        near, far = self.np_random.normal(size=2), self.np_random.normal(1000, 3, 1)
        return {"near": near.astype(np.float32), "far": far.astype(np.float32), "note": f"{self.left} left"}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = options["scenario"]
        return self._observe(), {}

    def step(self, action):
        self.left -= 1
        return self._observe(), float(action[0]), False, self.left == 0, {"log": {"steps": (1, "sum")}}


class Whiten(tt.Normalize):
    """A user's subclass."""


class Largest(tt.Transform):
    """A user's own stateful transform: it divides one field by the largest value that it has seen."""

    def __init__(self, field):
        super().__init__()
        self.field = field
        self.register_buffer("largest", torch.tensor(1.0))

    def forward(self, fields):
        return fields | {self.field: fields[self.field] / self.largest}

    def summarize(self, fields):
        return float(fields[self.field].abs().max())

    def merge(self, summary):
        self.largest.clamp_(min=summary)


class Graded(gym.Env):
    """Episodes outlast rollouts. `level` shows from the next reset on, and `pay` at once."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Discrete(2)
    level, pay = 0, 1

    @property
    def process(self):
        return os.getpid()

    def harder(self, by):
        self.level += by
        return self.level

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown, self.left = self.level, int(self.np_random.integers(10, 40))
        return np.array([self.shown, self.left], np.float32), {}

    def step(self, action):
        self.left -= 1
        return (
            np.array([self.shown, self.left], np.float32),
            float(action * self.pay),
            not self.left,
            False,
            {},
        )


class SavedGraded(Graded):
    """Its state leaves `pay` out."""

    def state_dict(self):
        return {"level": self.level, "shown": self.shown, "left": self.left}

    def load_state_dict(self, state):
        vars(self).update(state)
