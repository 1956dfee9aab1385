"""The ceiling: the environments alone, under random actions drawn beforehand."""

import gymnasium as gym

from timing.workloads import WORKLOADS


def train(option, name):
    workload = WORKLOADS[name]
    envs = [gym.make(workload.env) for _ in range(workload.num_envs)]
    actions = [envs[0].action_space.sample() for _ in range(1000)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)

    def job():
        for env in envs:
            for action in actions:
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        return len(envs) * len(actions)

    return job
