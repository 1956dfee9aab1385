"""Train robots to reach their goals in VMAS, a simulator that works in tensors.

    pip install vmas
    python examples/vmas_navigation.py [DEVICE [STEPS]]

VMAS has an interface of its own. This adapter gives it that of Isaac Lab and ManiSkill, with a column for
each agent of each world, so that all agents share one policy.
"""

import sys

import gymnasium as gym
import numpy as np
import torch
import vmas

import trimtab as tt


class Vmas(gym.vector.VectorEnv):
    """All episodes have one length, so knowing when to reset reads nothing from the device."""

    def __init__(self, num_envs, scenario="navigation", agents=4, length=100, device="cpu"):
        self.worlds = vmas.make_env(scenario, max(num_envs // agents, 1), device, n_agents=agents)
        self.num_envs, self.length, self.device = self.worlds.num_envs * agents, length, device
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        seen, done = self.worlds.observation_space[0], self.worlds.action_space[0]
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, seen.shape)
        self.single_action_space = gym.spaces.Box(done.low, done.high)

    def reset(self, *, seed=None, options=None):
        self.elapsed = 0
        return torch.cat(self.worlds.reset(seed)), {}

    def step(self, actions):
        observations, rewards, _, _ = self.worlds.step(list(actions.chunk(self.worlds.n_agents)))
        observations, rewards, info = torch.cat(observations), torch.cat(rewards), {}
        self.elapsed += 1
        truncated = torch.full_like(rewards, self.elapsed == self.length, dtype=torch.bool)
        if self.elapsed == self.length:
            info["final_obs"], observations = observations, self.reset()[0]
        return observations, rewards, torch.zeros_like(truncated), truncated, info


def main(device="cpu", steps=500_000):
    algorithm = tt.PPO(rollout_steps=50, minibatch_size=1024, epochs=4, learning_rate=2e-3, gamma=0.95)
    task = tt.Task(Vmas, env_args={"device": device})
    with tt.Trainer(task, algorithm, num_envs=512, device=device) as trainer:
        before = trainer.evaluate(episodes=64).mean_return
        after = trainer.fit(int(steps)).evaluate(episodes=64).mean_return
    print(f"Mean return: {before:.2f} before training, {after:.2f} after.")
    return before, after


if __name__ == "__main__":
    main(*sys.argv[1:])
