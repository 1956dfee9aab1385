import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from trimtab.errors import TrimtabError
from trimtab.functional.moments import Moments, running_returns


def test_s3_large_offsets_small_integers_and_infinity():
    assert Moments.of(1e9 + np.arange(3)).variance == pytest.approx(2 / 3)
    assert Moments.of(np.array([0, 255], np.uint8)).variance == 16256.25
    moments = Moments.of([1.0, 3.0])
    for bad in (np.inf, np.nan, 1e200):
        with pytest.raises(TrimtabError, match="NaN, infinity"):
            moments = moments.merge(Moments.of([0.0, bad]))
    assert (moments.count, moments.mean, moments.variance) == (2, 2, 1)


@pytest.mark.parametrize("seed", range(5))
def test_merged_parts_equal_the_whole(seed):
    rng = np.random.default_rng(seed)
    data = rng.normal(1e6, 3, (40, 2, 3))
    parts = np.split(data, [0, *sorted(rng.integers(0, 40, 5)), 40])
    merged = functools.reduce(Moments.merge, map(Moments.of, parts), Moments.empty((2, 3)))
    assert merged.count == 40
    assert_allclose(merged.mean, data.mean(axis=0))
    assert_allclose(merged.variance, data.var(axis=0))


def test_e5_the_running_return_restarts_with_each_episode():
    rewards, ended = np.ones((4, 1), np.float32), np.array([[False], [True], [False], [True]])
    assert running_returns(rewards, ended, np.zeros(1), 0.5).ravel().tolist() == [1, 1.5, 1, 1.5]
    carry = np.zeros(1)
    pieces = [running_returns(rewards[part], ended[part], carry, 0.5) for part in (slice(3), slice(3, 4))]
    assert np.concatenate(pieces).ravel().tolist() == [1, 1.5, 1, 1.5]


def test_mismatched_shapes_are_refused():
    with pytest.raises(TrimtabError, match="carry"):
        running_returns(np.ones((4, 2)), np.zeros((4, 2), bool), np.zeros(1), 0.5)
    with pytest.raises(TrimtabError, match="shapes"):
        Moments.empty((2,)).merge(Moments.of(np.ones((3, 1))))
