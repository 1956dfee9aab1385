import copy
from functools import partial

import numpy as np
import pytest
import torch
from toy_envs import Counter, Errand, same_weights, timeless_rows, trainer

import trimtab as tt


class Snapshots(tt.Callback):
    """The policy that each iteration began with, and the rollout that it learned from."""

    def __init__(self):
        self.policies, self.rollouts = [], []

    def on_train_start(self, trainer):
        self.policies.append(copy.deepcopy(trainer.policy))

    def on_train_end(self, trainer):
        self.rollouts.append(copy.deepcopy(trainer.rollout))


def logits_and_values(policy, observations):
    inputs = {"observation": torch.from_numpy(observations).flatten(0, 1)}
    logits, values = policy.network.evaluate(policy.transforms(inputs))
    return logits.view(*observations.shape[:2], -1), values.view(observations.shape[:2])


@pytest.mark.parametrize("truncate", [False, True])
def test_loss_and_gradient_follow_the_papers_sums(truncate, tmp_path):
    gamma, lam, rho_max, c_max, steps = 0.9, 0.8, 1.05, 0.97, 7
    algorithm = tt.IMPALA(
        rollout_steps=steps,
        learning_rate=0.03,
        gamma=gamma,
        vtrace_lambda=lam,
        rho_max=rho_max,
        c_max=c_max,
        entropy_coef=0.1,
        value_coef=0.3,
        hidden=(8,),
        scale_rewards=False,
        normalize_observations=False,
    )
    seen = Snapshots()
    with trainer(partial(Counter, 5, truncate), algorithm, callbacks=[seen], run_dir=tmp_path) as run:
        run.fit(iterations=4)
    policy, rollout = seen.policies[3], seen.rollouts[3]
    observations, actions = rollout.inputs["observation"][:-1], torch.from_numpy(rollout.actions["action"])
    logits, values = logits_and_values(policy, observations)
    now = torch.distributions.Categorical(logits=logits)
    then = torch.distributions.Categorical(logits=logits_and_values(seen.policies[1], observations)[0])
    ratios = (now.log_prob(actions) - then.log_prob(actions)).exp().detach().numpy()
    assert ratios.max() > rho_max and ratios.min() < c_max

    value = values.detach().numpy()
    following = logits_and_values(policy, observations + 1)[1].detach().numpy() * ~rollout.terminated
    rho, c = np.minimum(ratios, rho_max), lam * np.minimum(ratios, c_max)
    targets, advantages = value.copy(), np.zeros_like(value)
    for start, env in np.ndindex(value.shape):
        for t in range(start, steps):
            error = rho[t, env] * (1 + gamma * following[t, env] - value[t, env])
            targets[start, env] += gamma ** (t - start) * c[start:t, env].prod() * error
            if rollout.ended[t, env]:
                break
    for t, env in np.ndindex(value.shape):
        later = following[t, env] if rollout.ended[t, env] or t == steps - 1 else targets[t + 1, env]
        advantages[t, env] = rho[t, env] * (1 + gamma * later - value[t, env])
    expected = {
        "loss/policy": -(torch.from_numpy(advantages) * now.log_prob(actions)).mean(),
        "loss/value": (values - torch.from_numpy(targets)).square().mean(),
        "train/entropy": now.entropy().mean(),
    }
    (expected["loss/policy"] + 0.3 * expected["loss/value"] - 0.1 * expected["train/entropy"]).backward()
    expected["train/gradient_norm"] = torch.cat([p.grad.flatten() for p in policy.parameters()]).norm()

    row = timeless_rows(tmp_path)[-1]
    assert {key: row[key] for key in expected} == pytest.approx(
        {key: value.item() for key, value in expected.items()}, rel=1e-4
    )


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_the_acting_policy_is_as_old_as_is_logged_and_no_older(max_lag, tmp_path):
    seen, algorithm = Snapshots(), tt.IMPALA(rollout_steps=4, learning_rate=0.01, max_lag=max_lag)
    with trainer(algorithm=algorithm, callbacks=[seen], run_dir=tmp_path) as run:
        run.fit(iterations=3).fit(iterations=7)
    lags = [row.get("train/policy_lag", 0) for row in timeless_rows(tmp_path)]
    assert lags == [min(iteration, max_lag) for iteration in range(7)]
    for iteration in range(max_lag + 1, 7):
        rollout = seen.rollouts[iteration]
        logits = [logits_and_values(p, rollout.inputs["observation"][:-1])[0].detach() for p in seen.policies]
        matches = [i for i in range(7) if np.allclose(logits[i], rollout.outputs, atol=1e-6)]
        assert matches == [iteration - max_lag]


def test_a_resume_skips_no_step_that_was_collected_ahead(tmp_path):
    seen = Snapshots()
    algorithm = tt.IMPALA(rollout_steps=4, normalize_observations=False)
    make = partial(
        trainer, partial(Counter, 1000), algorithm, callbacks=[seen], run_dir=tmp_path, resume=True
    )
    with make() as first:
        first.fit(iterations=3)
    with make() as second:
        assert same_weights(first, second)
        second.fit(iterations=5)
    counts = np.concatenate([rollout.inputs["observation"][:-1, 0, 0] for rollout in seen.rollouts])
    assert counts.tolist() == list(range(20)) and second.steps == 40


def test_without_lag_ratios_are_one_with_masks_memory_and_mixed_actions(tmp_path):
    algorithm = tt.IMPALA(rollout_steps=10, memory="lstm", memory_size=8, sequence_length=4, max_lag=0)
    with trainer(Errand, algorithm, run_dir=tmp_path) as run:
        run.fit(iterations=3)
    assert all(row["train/kl"] < 1e-9 for row in timeless_rows(tmp_path))


def test_it_learns():
    with trainer(algorithm=tt.IMPALA.preset("CartPole-v1"), num_envs=8, seed=5) as run:
        assert run.fit(25_000).evaluate(episodes=5).mean_return > 100
