import copy
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toy_envs import Counter, Errand, Noise, Recall, Spot, small_ppo, trainer

import trimtab as tt


def plain_copy(policy):
    network = copy.deepcopy(policy.network)
    actor = nn.Sequential(*network.actor.features.body, network.heads[0].linear)
    return actor, nn.Sequential(*network.critic.features.body, network.value), network.heads[0].log_std


def test_an_iteration_agrees_with_plain_pytorch():
    settings = {
        "rollout_steps": 12,
        "minibatch_size": 24,
        "epochs": 4,
        "learning_rate": 0.02,
        "entropy_coef": 0.01,
    }
    algorithm = small_ppo(
        normalize_observations=False, scale_rewards=False, gamma=0.9, gae_lambda=0.8, **settings
    )
    run = trainer(lambda: Noise(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))), algorithm)
    actor, critic, log_std = plain_copy(run.policy)
    rollout = run.fit(iterations=1).rollout
    assert rollout.terminated.any() and rollout.truncated.any()

    observations, actions = torch.tensor(rollout.inputs["observation"][:-1]), torch.tensor(rollout.samples)
    with torch.no_grad():
        values = critic(observations)[..., 0]
        next_values = critic(torch.tensor(rollout.successors()["observation"]))[..., 0]
        old = torch.distributions.Normal(actor(observations), log_std.exp()).log_prob(actions).sum(-1)
    advantages = torch.zeros(12, 2)
    for i in range(2):
        running = 0.0
        for t in reversed(range(12)):
            future = 0 if rollout.terminated[t, i] else 0.9 * next_values[t, i]
            running = (
                rollout.rewards[t, i] + future - values[t, i] + (0 if rollout.ended[t, i] else 0.72 * running)
            )
            advantages[t, i] = running
    parameters = [*actor.parameters(), log_std, *critic.parameters()]
    adam = torch.optim.Adam(parameters, lr=0.02, eps=1e-5)
    scaled = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    for _ in range(4):
        distribution = torch.distributions.Normal(actor(observations), log_std.exp())
        ratio = (distribution.log_prob(actions).sum(-1) - old).exp()
        loss = -torch.min(ratio * scaled, ratio.clamp(0.8, 1.2) * scaled).mean()
        loss += 0.5 * (critic(observations)[..., 0] - values - advantages).square().mean()
        adam.zero_grad()
        (loss - 0.01 * distribution.entropy().sum(-1).mean()).backward()
        nn.utils.clip_grad_norm_(parameters, 0.5)
        adam.step()

    assert run.metrics.peek("train/clip_fraction") > 0
    trained_actor, trained_critic, trained_log_std = plain_copy(run.policy)
    ours = [*trained_actor.parameters(), trained_log_std, *trained_critic.parameters()]
    torch.testing.assert_close(ours, parameters, atol=2e-5, rtol=1e-4)


def test_losses_agree_with_stable_baselines3_on_the_same_weights():
    sb3 = pytest.importorskip("stable_baselines3")
    settings = {"normalize_observations": False, "scale_rewards": False, "normalize_advantages": False}
    algorithm = tt.PPO(rollout_steps=64, minibatch_size=64, epochs=3, learning_rate=0.01, **settings)
    run = trainer("CartPole-v1", algorithm, num_envs=1)
    actor, critic, _ = plain_copy(run.policy)
    rollout = run.fit(iterations=1).rollout

    peer = sb3.PPO("MlpPolicy", "CartPole-v1", 0.01, 64, 64, 3, normalize_advantage=False, device="cpu")
    peer.set_logger(sb3.common.logger.Logger(None, []))
    nets = peer.policy.mlp_extractor
    for theirs, ours in (
        ([*nets.policy_net, peer.policy.action_net], actor),
        ([*nets.value_net, peer.policy.value_net], critic),
    ):
        nn.Sequential(*theirs).load_state_dict(ours.state_dict())
    observations, actions = (
        torch.tensor(rollout.inputs["observation"]),
        torch.tensor(rollout.actions["action"]),
    )
    with torch.no_grad():
        for t in range(64):
            value, log_prob, _ = peer.policy.evaluate_actions(observations[t], actions[t])
            started = rollout.ended[t - 1] if t else np.ones(1)
            peer.rollout_buffer.add(
                observations[t].numpy(), actions[t].numpy(), rollout.rewards[t], started, value, log_prob
            )
        peer.rollout_buffer.compute_returns_and_advantage(
            peer.policy.predict_values(observations[64]), rollout.ended[-1]
        )
    peer.train()
    logged = peer.logger.name_to_value
    assert run.metrics.peek("loss/policy") == pytest.approx(logged["train/policy_gradient_loss"], rel=1e-4)
    assert run.metrics.peek("loss/value") == pytest.approx(logged["train/value_loss"], rel=1e-4)
    assert run.metrics.peek("train/entropy") == pytest.approx(-logged["train/entropy_loss"], rel=1e-4)


def test_d2_the_joint_ratio_is_what_is_clipped():
    algorithm = small_ppo(normalize_advantages=False, value_coef=0.0, rollout_steps=2)
    run = trainer(lambda: Noise(spaces.Discrete(2), spaces.MultiDiscrete([2, 2])), algorithm).fit(1)
    learner, ones = run._training.learner, np.ones((2, 2), np.float32)
    batch = learner.rollouts.batch(run.rollout, advantage=ones, target=ones)
    # In each head, the action that was taken was then 1.15 times less likely than it is now.
    now = run.policy.outputs(batch.inputs)[0].detach().view(4, 2, 2).softmax(-1)
    taken = torch.nn.functional.one_hot(batch.sample.long(), 2).bool()
    then = torch.where(taken, now / 1.15, 1 - now.flip(-1) / 1.15)
    results = learner.step(batch.replace(acted=then.log().view(4, 4)))
    assert results["loss/policy"].item() == pytest.approx(-1.2)
    assert results["train/kl"].item() == pytest.approx(0.3225 - math.log(1.3225), rel=1e-4)
    assert results["train/gradient_norm"] == 0


@pytest.mark.parametrize(("steps", "minibatch"), [(5, 4), (1, 4), (4, 4)])
def test_d6_a_remainder_of_one_is_padded_not_dropped(steps, minibatch):
    algorithm = small_ppo(rollout_steps=steps, minibatch_size=minibatch)
    run = trainer(lambda: Counter(1), algorithm, num_envs=1).fit(iterations=3)  # All advantages are equal.
    rows = torch.cat(list(run._training.learner.rollouts.minibatches((steps, 1), minibatch)), 1)
    assert sorted(rows[rows >= 0].tolist()) == list(range(steps))
    assert all(parameter.isfinite().all() for parameter in run.policy.parameters())
    assert math.isfinite(run.metrics.peek("loss/policy"))


def test_e5_reward_scaling_sees_each_episodes_own_return():
    algorithm = small_ppo(rollout_steps=4, gamma=0.5, normalize_observations=False)
    moments = (
        trainer(lambda: Counter(2), algorithm, num_envs=1).fit(1)._training.learner.rollouts.returns.moments
    )
    assert (moments.count, moments.mean, moments.variance) == (4, 1.25, np.var([1, 1.5, 1, 1.5]))


def test_target_kl_skips_epochs():
    def updates(**settings):
        return trainer(algorithm=small_ppo(epochs=8, **settings)).fit(1)._training.learner.adam.count

    assert (updates(), updates(target_kl=1e-12)) == (16, 2)


def test_schedules_follow_absolute_steps():
    run = trainer(algorithm=small_ppo(learning_rate=tt.Linear(1e-3, 0, 128), normalize_observations=False))
    assert run.fit(iterations=3).metrics.peek("train/learning_rate") == pytest.approx(5e-4)


def quick(**settings):
    return tt.PPO(**{"rollout_steps": 32, "epochs": 4, "learning_rate": 3e-3, "hidden": (32,)} | settings)


@pytest.mark.parametrize(("memory", "low", "high"), [(None, 0.3, 0.7), ("gru", 0.98, 1), ("lstm", 0.98, 1)])
def test_memory_solves_what_a_feed_forward_network_cannot(memory, low, high):
    run = trainer(Recall, quick(memory=memory, sequence_length=8, memory_size=16), num_envs=8).fit(5_000)
    assert low <= run.evaluate(episodes=100).mean_return <= high


def test_learns_from_pixels():
    assert (
        trainer(Spot, quick(learning_rate=1e-3), num_envs=8).fit(3_000).evaluate(episodes=50).mean_return
        > 0.95
    )


def test_learns_masks_memory_and_mixed_actions_together():
    run = trainer(Errand, quick(memory="gru", sequence_length=8, memory_size=32), num_envs=8).fit(10_000)
    assert run.evaluate(episodes=50).mean_return > 1.7  # At best 2; without memory, about 0.85.


def test_taxi_never_sees_an_illegal_action():
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return super().step(action)

    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    run = trainer(lambda: Strict(gym.make(taxi))).fit(1_000)
    assert run.rollout.rewards.min() >= -1 and run.evaluate(episodes=2).mean_return >= -200
