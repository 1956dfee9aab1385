"""The guide's TensorEnv beside its plain Gymnasium twin: the same settings, seeds and budget.

    python benchmarks/tensor_env.py [--steps 1000000]

Both are evaluated on the twin, over the same 200 episodes. Times leave out compilation.
"""

import argparse
import re
import statistics
from pathlib import Path

import gymnasium as gym
import numpy as np

import trimtab as tt

GUIDE = Path(__file__).parents[1] / "docs/tensor-environments.md"


class Twin(gym.Env):
    """Written for speed, in plain Python numbers."""

    observation_space = gym.spaces.Box(0, 30, (2,))
    action_space = gym.spaces.Discrete(10)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.coming, self.day = int(10 * self.np_random.random()), 0, 0
        return np.array([self.stock, 0], np.float32), {}

    def step(self, action):
        stock, demand = min(self.stock + self.coming, 30), int(8 * self.np_random.random())
        sold = min(stock, demand)
        self.stock, self.coming, self.day = stock - sold, action, self.day + 1
        profit = 3 * sold - action - 2 * (action > 0) - 0.2 * self.stock
        info = {"log": {"missed": demand - sold}}
        return np.array([self.stock, action], np.float32), profit, False, self.day == 50, info


def from_guide():
    """Its class and its algorithm."""
    definition, _, use = re.findall(r"```python\n(.*?)```", GUIDE.read_text("utf-8"), re.S)[0].partition(
        "\nwith "
    )
    exec(definition, names := {"__name__": "__main__"})
    return names["Inventory"], eval(re.search(r"tt\.PPO\(.*?\)", use)[0])


def main(steps):
    inventory, algorithm = from_guide()
    rates, returns = {inventory: [], Twin: []}, {inventory: [], Twin: []}
    for seed in range(3):
        for env in rates:
            with tt.Trainer(env, algorithm, num_envs=64, seed=seed, progress=False) as trainer:
                trainer.fit(steps)
            rates[env].append(trainer.steps / trainer.seconds)
            returns[env].append(tt.evaluate(trainer.policy, Twin, episodes=200, num_envs=16).mean_return)
    print("| | Steps per second | Return, seeds 0, 1, 2 |\n|---|--:|--:|")
    for env, name in ((inventory, "`TensorEnv`"), (Twin, "Gymnasium twin")):
        scores = " / ".join(f"{score:.0f}" for score in returns[env])
        print(f"| {name} | {statistics.median(rates[env]):,.0f} | {scores} |")
    print(f"\nRatio: {statistics.median(rates[inventory]) / statistics.median(rates[Twin]):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=1_000_000)
    main(parser.parse_args().steps)
