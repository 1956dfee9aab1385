"""Stable-Baselines3, sb3-contrib, and SBX, the JAX twin. The option is the name of the package."""

import importlib
import sys

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecMonitor

from timing import workloads as w


def make(package, workload, seed=0):
    settings = {"policy_kwargs": {"net_arch": list(workload.hidden)}, "batch_size": workload.batch_size}
    if workload.algorithm == "ppo":
        settings |= {"n_steps": workload.rollout_steps, "n_epochs": workload.epochs}
        if package == "sbx":
            from flax import linen

            settings["policy_kwargs"]["activation_fn"] = linen.tanh
    else:
        settings |= {
            "buffer_size": w.BUFFER_SIZE,
            "learning_starts": w.LEARNING_STARTS,
            "train_freq": workload.update_every,
        }
    if workload.algorithm == "dqn":
        settings |= {
            "exploration_initial_eps": w.EPSILON,
            "exploration_final_eps": w.EPSILON,
            "target_update_interval": w.TARGET_EVERY,
        }
    name, policy = workload.algorithm.upper(), "MlpPolicy"
    if workload.lstm:
        name, policy = "RecurrentPPO", "MlpLstmPolicy"
        settings["policy_kwargs"]["lstm_hidden_size"] = workload.lstm
    if workload.atari:
        import ale_py  # noqa: F401 (it registers the games)
        from stable_baselines3.common.env_util import make_atari_env

        env, policy = VecFrameStack(make_atari_env(workload.env, workload.num_envs), 4), "CnnPolicy"
    else:
        env = VecMonitor(DummyVecEnv([lambda: gym.make(workload.env)] * workload.num_envs))
    algorithm = getattr(importlib.import_module(package), name)
    model = algorithm(policy, env, learning_rate=w.LEARNING_RATE, seed=seed, device=w.DEVICE, **settings)
    model.set_logger(Logger(None, []))
    return model


def train(package, name):
    workload = w.WORKLOADS[name]
    model = make(package, workload)
    model.learn(w.LEARNING_STARTS)

    def job():
        before = model.num_timesteps
        model.learn(workload.chunk, reset_num_timesteps=False)
        return model.num_timesteps - before

    return job


class StopAtTarget(BaseCallback):
    def _on_step(self):
        return True

    def _on_rollout_end(self):
        recent = [episode["r"] for episode in self.model.ep_info_buffer][-w.TARGET_EPISODES :]
        if len(recent) == w.TARGET_EPISODES and np.mean(recent) >= w.TARGET_RETURN:
            self._on_step = lambda: False


if __name__ == "__main__":
    goal, seed = sys.argv[1:]
    model = make("stable_baselines3", w.WORKLOADS.get(goal, w.W1), int(seed))
    if goal != "target":
        model.learn(w.WHOLE_STEPS[goal])
    else:
        model.learn(w.TARGET_STEP_LIMIT, callback=StopAtTarget())
    print(model.num_timesteps)
