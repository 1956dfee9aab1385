"""Tianshou, driven by its collector and `update`, without its trainer's logging."""

import gymnasium as gym
import numpy as np
import torch
from tianshou.algorithm.modelfree import dqn, ppo, reinforce, sac
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Batch, Collector, PrioritizedReplayBuffer, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic
from tianshou.utils.net.discrete import DiscreteActor, DiscreteCritic
from tianshou.utils.torch_utils import policy_within_training_step

from timing import workloads as w

ADAM = AdamOptimizerFactory(lr=w.LEARNING_RATE)


def make_ppo(shape, actions, hidden):
    actor_net, critic_net = (
        Net(state_shape=shape, hidden_sizes=hidden, activation=torch.nn.Tanh) for _ in "ac"
    )
    if isinstance(actions, gym.spaces.Discrete):
        actor = DiscreteActor(preprocess_net=actor_net, action_shape=actions.n, softmax_output=False)
        policy = reinforce.DiscreteActorPolicy(actor=actor, action_space=actions)
    else:
        actor = ContinuousActorProbabilistic(
            preprocess_net=actor_net, action_shape=actions.shape, unbounded=True
        )
        policy = reinforce.ProbabilisticActorPolicy(
            actor=actor,
            dist_fn=lambda moments: torch.distributions.Independent(torch.distributions.Normal(*moments), 1),
            action_space=actions,
        )
    return ppo.PPO(
        policy=policy, critic=DiscreteCritic(preprocess_net=critic_net), optim=ADAM, max_grad_norm=0.5
    )


def make_sac(shape, actions, hidden):
    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(state_shape=shape, hidden_sizes=hidden),
        action_shape=actions.shape,
        unbounded=True,
        conditioned_sigma=True,
    )
    critic = Net(state_shape=shape, action_shape=actions.shape, hidden_sizes=hidden, concat=True)
    return sac.SAC(
        policy=sac.SACPolicy(actor=actor, action_space=actions),
        policy_optim=ADAM,
        critic=ContinuousCritic(preprocess_net=critic),
        critic_optim=ADAM,
        alpha=sac.AutoAlpha(-actions.shape[0], 0.0, ADAM),
    )


def make_dqn(shape, actions, hidden):
    model = Net(state_shape=shape, action_shape=actions.n, hidden_sizes=hidden)
    policy = dqn.DiscreteQLearningPolicy(model=model, action_space=actions, eps_training=w.EPSILON)
    return dqn.DQN(policy=policy, optim=ADAM, target_update_freq=w.TARGET_EVERY // 4, is_double=False)


def train(option, name):
    workload = w.WORKLOADS[name]
    envs = DummyVectorEnv([lambda: gym.make(workload.env)] * workload.num_envs)
    make = {"ppo": make_ppo, "sac": make_sac, "dqn": make_dqn}[workload.algorithm]
    algorithm = make(envs.observation_space[0].shape, envs.action_space[0], workload.hidden)
    buffer = VectorReplayBuffer(workload.chunk if workload.epochs else w.BUFFER_SIZE, workload.num_envs)
    collector = Collector(algorithm, envs, buffer, exploration_noise=True)
    collector.reset()
    if not workload.epochs:
        collector.collect(n_step=w.LEARNING_STARTS, random=True)

    def job():
        with policy_within_training_step(algorithm.policy):
            if workload.epochs:
                collector.collect(n_step=workload.chunk)
                algorithm.update(buffer, batch_size=workload.batch_size, repeat=workload.epochs)
                collector.reset_buffer(keep_statistics=True)
                return workload.chunk
            collector.collect(n_step=workload.update_every)
            algorithm.update(buffer, sample_size=workload.batch_size)
            return workload.update_every

    return job


def prioritized(option, capacity):
    buffer = PrioritizedReplayBuffer(int(capacity), alpha=0.6, beta=0.4)
    observations = Batch(w.replay_observations(int(capacity) + 1))
    for step in range(int(capacity)):
        ends = {"terminated": False, "truncated": False}
        buffer.add(Batch(obs=observations[step], obs_next=observations[step + 1], act=0, rew=0.0, **ends))
    priorities = np.random.default_rng(0).random(w.REPLAY_BATCH)

    def job():
        buffer.update_weight(buffer.sample(w.REPLAY_BATCH)[1], priorities)
        return 1

    return job
