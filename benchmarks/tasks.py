"""The environments of learning.py that are not simply a Gymnasium id."""

import importlib
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import trimtab as tt

# The package that registers each family of ids.
PACKAGES = {
    "Fetch": "gymnasium_robotics",
    "parking": "highway_env",
    "popgym": "popgym",
    "MiniGrid": "minigrid",
}


class BitFlipping(gym.Env):
    """Andrychowicz et al. (2017): flip one bit at each step, to reach a random pattern."""

    def __init__(self, bits: int = 20) -> None:
        self.bits, self.action_space = bits, spaces.Discrete(bits)
        self.observation_space = spaces.Dict(
            {f"{k}_goal": spaces.MultiBinary(bits) for k in ("achieved", "desired")}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        (self.state, self.goal), self.time = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8), 0
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}, {}

    def step(self, action: Any) -> Any:
        self.state[action] ^= 1
        self.time += 1
        done = bool(self.compute_terminated(self.state, self.goal, {}))
        observation = {"achieved_goal": self.state.copy(), "desired_goal": self.goal}
        return observation, done - 1.0, done, self.time == self.bits, {"is_success": done}

    def compute_terminated(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return (achieved == desired).all(-1)

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: Any) -> Any:
        return self.compute_terminated(achieved, desired, info) - 1.0


def make(name: str) -> gym.Env:
    if name == "BitFlipping-20":
        return BitFlipping()
    if name == "PendulumNoVelocity":
        angle = spaces.Box(-1, 1, (2,))
        return gym.wrappers.TransformObservation(tt.make_env("Pendulum-v1"), lambda seen: seen[:2], angle)
    if name.startswith("MinAtar"):
        if name not in gym.registry:
            importlib.import_module("minatar.gym").register_envs()
        return tt.make_env(name, max_episode_steps=10_000)
    importlib.import_module(next(package for start, package in PACKAGES.items() if name.startswith(start)))
    env = tt.make_env(name)
    return importlib.import_module("minigrid.wrappers").ImgObsWrapper(env) if "MiniGrid" in name else env
