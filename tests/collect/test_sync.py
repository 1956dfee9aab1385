"""Statistics that workers gather are merged once, and every copy gets the result."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from toy_envs import same_weights, small_ppo, trainer
from worker_envs import Largest, Scenario, Whiten

import trimtab as tt

TASK = tt.Task(Scenario, train=[3, 5, 8, 13], test=[9, 1, 4, 2, 7, 30, 6])


def test_ten_syncs_over_three_processes_equal_one_pass():
    seen = []

    class Watched(Scenario):
        def _observe(self):
            self.observation = super()._observe()
            return self.observation

        def step(self, action):
            seen.append(self.observation)  # A worker process fills a copy of the list.
            return super().step(action)

    def make(backend):
        transforms = [Whiten("near"), tt.Normalize("far"), Largest("far")]
        task = tt.Task(Watched, **TASK.splits)
        return trainer(task, workers=3, num_envs=6, transforms=transforms, backend=backend)

    with make("process") as run, make("inline") as inline:
        report = run.fit(iterations=9).evaluate("test")  # The warm-up is a sync as well.
        inline.fit(iterations=9)
        observations = list(seen)
        assert report == inline.evaluate("test")
    assert [row["steps"] for row in report.episodes] == TASK.splits["test"]  # Each exactly once, in order.
    assert same_weights(run, inline) and run.policy.transforms[Largest].largest > 1

    for name, normalizer in zip(("near", "far"), run.policy.transforms.find(tt.Normalize), strict=True):
        rows = np.array([observation[name] for observation in observations], np.float64)
        moments = normalizer.statistics[name].moments
        assert moments.count == len(rows) == 10 * 16 * 6
        np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-12, atol=1e-14)
        np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-10)


class Listed(gym.Env):
    """Shows its scenario's numbers in turn."""

    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.numbers = iter(options["scenario"])
        return self.step(0)[0], {}

    def step(self, action):
        number = next(self.numbers, 0)
        return np.array([number], np.float32), 0.0, number == 0, False, {}


def test_s1_only_what_is_new_is_merged(linked_workers):
    task = tt.Task(Listed, train=[[1, 2, 5], [3, 4, 6]], test=[[9, 9], [8]])
    with trainer(task, small_ppo(rollout_steps=1), workers=2) as run:
        run.fit(iterations=2)  # After a warm-up of one step.
        for _ in range(100):
            run.evaluate("test")
    for policy in [run.policy, *(link.host.worker.policy for link in linked_workers)]:
        moments = policy.transforms[tt.Normalize].statistics["observation"].moments
        assert moments.count == 6
        assert (moments.mean[0], moments.variance[0]) == pytest.approx((3.5, 35 / 12), rel=1e-12)


def test_s2_subclasses_and_second_normalisers_are_synced_and_saved(linked_workers, tmp_path):
    transforms = [Whiten("near"), tt.Normalize("far")]
    with trainer(TASK, workers=2, transforms=transforms, run_dir=tmp_path) as run:
        run.fit(iterations=2).evaluate("test")
    loaded = tt.load_policy(tmp_path, transforms=[Whiten("near")])
    for policy in [loaded, *(link.host.worker.policy for link in linked_workers)]:
        near, far = (next(iter(step.statistics.values())) for step in policy.transforms.find(tt.Normalize))
        assert near.count == far.count == run.steps
        assert torch.allclose(far.mean, torch.tensor(1000.0).double(), atol=2)
        assert same_weights(policy, run)
