"""A task that is learnt in a few hundred steps, and can be told to misbehave."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Matching(gym.Env):
    """Four steps; each pays 1 for naming which of four lights is on. A random policy earns 1."""

    observation_space = gym.spaces.Box(0, 1, (4,), np.float32)
    action_space = gym.spaces.Discrete(4)
    steps_in_process = 0

    def __init__(self, fault=None, masked=False):
        self.fault, self.masked = fault, masked

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options and options["scenario"] == "test":
            raise AssertionError("a test scenario was played")
        self.time, self.bonus = 0, 100 * (bool(options) and options["scenario"] == "val")
        return self._look()

    def _look(self):
        self.light = self.np_random.integers(4)
        observation = np.eye(4, dtype=np.float32)[self.light]
        return observation, {"action_mask": observation.astype(np.int8)} if self.masked else {}

    def step(self, action):
        if self.fault == "raise":
            raise ValueError("the lights went out")
        if self.fault == "crash":
            os._exit(7)
        Matching.steps_in_process += 1
        if str(Matching.steps_in_process) == os.environ.get("STALL_AT_STEP"):
            print("stalled", flush=True)
            Path("stalled").touch()
            time.sleep(float(os.environ["STALL_SECONDS"]))
        reward = float(action == self.light) + self.bonus
        self.time += 1
        observation, info = self._look()
        return observation, reward, self.time == 4, False, info
