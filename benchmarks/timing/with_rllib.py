"""RLlib with a local runner and a local learner."""

import socket

from ray.rllib.algorithms import dqn, ppo, sac
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from timing import workloads as w


def train(option, name):
    if [interface for _, interface in socket.if_nameindex()] != ["lo"]:
        raise RuntimeError("Ray probes the network as it starts, so run this where only loopback exists")
    workload = w.WORKLOADS[name]
    hidden = list(workload.hidden)
    if workload.algorithm == "ppo":
        config = ppo.PPOConfig().training(
            train_batch_size_per_learner=workload.chunk,
            minibatch_size=workload.batch_size,
            num_epochs=workload.epochs,
            lr=w.LEARNING_RATE,
            use_kl_loss=False,
            grad_clip=0.5,
        )
        model = DefaultModelConfig(fcnet_hiddens=hidden, fcnet_activation="tanh", vf_share_layers=False)
        fragment = workload.rollout_steps
    else:
        if workload.algorithm == "sac":
            config = sac.SACConfig()
            model = DefaultModelConfig(fcnet_hiddens=hidden, fcnet_activation="relu")
        else:
            config = dqn.DQNConfig().training(
                double_q=False, dueling=False, epsilon=w.EPSILON, target_network_update_freq=w.TARGET_EVERY
            )
            model = DefaultModelConfig(fcnet_hiddens=hidden, fcnet_activation="relu")
        # Each training step takes one fragment and makes one update.
        fragment = workload.update_every
        config = config.training(
            train_batch_size_per_learner=workload.batch_size,
            num_steps_sampled_before_learning_starts=w.LEARNING_STARTS,
            replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": w.BUFFER_SIZE},
        )
    algorithm = (
        config.environment(workload.env)
        .env_runners(
            num_env_runners=0, num_envs_per_env_runner=workload.num_envs, rollout_fragment_length=fragment
        )
        .rl_module(model_config=model)
        .reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=workload.chunk // 2)
        .debugging(seed=0)
        .build_algo()
    )
    steps = 0

    def job():
        nonlocal steps
        before, steps = steps, algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"]
        return int(steps - before)

    while steps < w.LEARNING_STARTS:
        job()
    return job
