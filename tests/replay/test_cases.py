"""Small inputs with known right answers."""

import numpy as np
import pytest
from gymnasium import spaces

from trimtab.functional.sum_tree import SumTree
from trimtab.replay import Prioritized, ReplayBuffer, Slices, WithoutReplacement

NUMBER = spaces.Box(-np.inf, np.inf, (), np.float32)


def make(capacity=8, **settings):
    return ReplayBuffer(NUMBER, spaces.Discrete(2), capacity, **settings)


def everything(buffer):
    batch = buffer.sample(len(buffer))
    return batch.map(lambda array: array[np.argsort(batch.indices)])


def test_r1_the_successor_of_a_truncated_step_is_its_true_last_observation():
    buffer = make(sampler=WithoutReplacement(), gamma=0.9)
    buffer.add(10, 0, 1, 11)
    buffer.add(11, 0, 1, 12, False, True)
    buffer.add(0, 0, 1, 1)
    batch = everything(buffer)
    assert batch.next_observations.tolist() == [11, 12, 1]
    assert (batch.rewards + batch.discounts * batch.next_observations)[1] == pytest.approx(11.8)


@pytest.mark.parametrize(("terminated", "targets"), [(True, [3, 4, 4]), (False, [4, 6, 8])])
def test_r2_n_step_returns_stop_at_the_end_of_the_episode(terminated, targets):
    buffer = make(sampler=WithoutReplacement(), gamma=0.5, n_step=3)
    buffer.add(0, 0, 1, 1)
    buffer.add(1, 0, 2, 2)
    buffer.add(2, 0, 4, 8, terminated, not terminated)
    buffer.add(50, 0, 100, 51)
    batch = everything(buffer)
    assert (batch.rewards + batch.discounts * batch.next_observations)[:3].tolist() == targets
    assert (batch.rewards[3], batch.discounts[3], batch.next_observations[3]) == (100, 0.5, 51)


def test_r3_slices_never_cross_the_write_head():
    buffer = make(5, sampler=Slices(3))
    for step in range(7):
        buffer.add(step, 0, 0, step + 1)
    assert set(map(tuple, buffer.sample(200).observations.tolist())) == {(2, 3, 4), (3, 4, 5), (4, 5, 6)}


def test_r4_the_sum_tree_never_finds_an_empty_slot():
    tree = SumTree(8)
    tree.set(np.arange(3), np.array([0.1, 0.2, 0.3]))
    assert tree.find(np.array([0, tree.total, np.nextafter(tree.total, 1)])).tolist() == [0, 2, 2]


@pytest.mark.parametrize("capacity", [1, 2, 7, 64, 100])
def test_the_sum_tree_agrees_with_a_running_sum(capacity):
    rng, tree, weights = np.random.default_rng(capacity), SumTree(capacity), np.zeros(capacity)
    for _ in range(50):
        slots = rng.permutation(capacity)[:5]
        weights[slots] = rng.integers(0, 4, len(slots))
        tree.set(slots, weights[slots])
        if weights.any():
            masses = np.arange(0, weights.sum(), 0.5)
            assert tree.find(masses).tolist() == np.searchsorted(weights.cumsum(), masses, "right").tolist()
            assert (tree.total, tree.maximum) == (weights.sum(), weights.max())
            assert tree.minimum == weights[weights > 0].min()


def test_r5_a_new_step_gets_the_largest_raw_priority():
    buffer = make(sampler=Prioritized(alpha=0.5, beta=1))
    buffer.add(0, 0, 0, 1, priority=1)
    buffer.add(1, 0, 0, 2, priority=16)
    buffer.add(2, 0, 0, 3)
    batch = buffer.sample(90_000)
    assert np.bincount(batch.indices) / 90_000 == pytest.approx([1 / 9, 4 / 9, 4 / 9], abs=0.006)
    assert batch.weights.tolist() == np.array([1, 0.25, 0.25])[batch.indices].tolist()


@pytest.mark.parametrize("steps", [0, 13])
def test_r6_a_loaded_prioritised_buffer_equals_its_twin(steps, tmp_path):
    saved, twin = make(5, sampler=Prioritized()), make(5, sampler=Prioritized())
    for buffer in (saved, twin):
        for step in range(steps):
            buffer.add(step, 1, step, step + 1, step % 4 == 3, priority=step + 0.5)
            buffer.sample(2)
    saved.save(tmp_path)
    loaded = ReplayBuffer.load(tmp_path)
    assert len(loaded) == len(twin)
    for step in range(steps, steps + 7):
        if len(twin):
            np.testing.assert_equal(vars(loaded.sample(16)), vars(twin.sample(16)))
        for buffer in (loaded, twin):
            buffer.add(step, 0, 1, step + 1)


def test_r7_dtypes_come_from_the_spaces_not_from_the_first_step():
    space = spaces.Dict(
        image=spaces.Box(0, 255, (3, 32, 32), np.uint8), vector=spaces.Box(0, 1, (2,), np.float64)
    )
    buffer = ReplayBuffer(space, spaces.Discrete(2), 1000, sampler=WithoutReplacement())
    observation = {"image": np.full((3, 32, 32), 255), "vector": [0.1, 1]}
    buffer.add(observation, 0, 0, observation)
    buffer.add(observation, 0, 0.5, observation)
    batch = everything(buffer)
    assert batch.observations["image"].dtype == np.uint8
    assert batch.observations["vector"].tolist() == [[0.1, 1]] * 2
    assert batch.rewards.tolist() == [0, 0.5]
    assert buffer.nbytes < 1.02 * 1000 * 3 * 32 * 32
