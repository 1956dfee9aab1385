"""Runs whose spaces format 1 read differently. To make the archive, run this file with that release."""

import json
import shutil
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box
from torch import nn

import trimtab as tt

ARCHIVE = Path(__file__).parent / "spaces" / "stored_layouts.tar.xz"
FREE = Box(-9, 9, (1,))
CASES = {
    "cube": (Box(-np.inf, np.inf, (2, 8, 8)), FREE, []),
    "planes": (Box(0, 255, (8, 8, 9), np.uint8), FREE, []),
    "stacked": (Box(0, 1000, (8, 8, 1)), FREE, [tt.FrameStack(2), tt.ScaleImages()]),
    "one-sided": (Box(0, np.inf, (2,), np.float64), Box(-np.inf, -0.5, (1,)), [tt.Clip(0, 1e9)]),
}


class Random(gym.Env):
    def __init__(self, case):
        self.observation_space, self.action_space, _ = CASES[case]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.step([0])[0], {}

    def step(self, action):
        space = self.observation_space
        observation = self.np_random.uniform(0, 3, space.shape).astype(space.dtype)
        return observation, -abs(float(action[0]) + 2), False, False, {}


def network(space):
    return nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(space.shape)), 2))


def make(case, **settings):
    algorithm = tt.PPO(network=network, rollout_steps=8, minibatch_size=8, epochs=2, learning_rate=0.03)
    settings |= {"transforms": CASES[case][2], "num_envs": 1, "compile": "off", "progress": False}
    return tt.Trainer(lambda: Random(case), algorithm, **settings)


def actions(case, policy):
    policy.reset(seed=0)
    observations = (Random(case).reset(seed=seed)[0] for seed in range(8))
    return [float(policy.act(observation, deterministic=False)[0]) for observation in observations]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        expected = {}
        for case in CASES:
            with make(case, run_dir=Path(folder, case)) as stopped, make(case) as whole:
                policies = stopped.fit(iterations=1).policy, whole.fit(iterations=2).policy
            expected[case] = [actions(case, policy) for policy in policies]
        Path(folder, "expected.json").write_text(json.dumps(expected))
        shutil.make_archive(str(ARCHIVE).removesuffix(".tar.xz"), "xztar", folder, owner="root", group="root")
