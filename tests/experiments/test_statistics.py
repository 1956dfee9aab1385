import numpy as np
import pytest
from scipy import stats

from trimtab.errors import TrimtabError
from trimtab.experiments import statistics


def samples(count, size=(3, 12)):
    rng = np.random.default_rng(7)
    return [rng.integers(0, 8, rng.integers(*size)).astype(float) for _ in range(count)]


def test_interquartile_mean_is_scipys_trimmed_mean():
    assert statistics.interquartile_mean([100, 1, 2, 3, -50]).value == 2
    for scores in samples(20, (1, 15)):
        assert statistics.interquartile_mean(scores).value == pytest.approx(stats.trim_mean(scores, 0.25))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (statistics.mean, np.mean),
        (statistics.interquartile_mean, lambda x, axis: stats.trim_mean(x, 0.25, axis=axis)),
    ],
)
def test_intervals_agree_with_scipys_percentile_bootstrap(ours, theirs):
    scores = np.random.default_rng(3).exponential(100, 15)
    expected = stats.bootstrap((scores,), theirs, method="percentile", n_resamples=50_000, rng=0)
    assert ours(scores)[1:] == pytest.approx(expected.confidence_interval, abs=0.15 * expected.standard_error)


def test_probability_better_counts_pairs_and_half_the_ties():
    assert statistics.probability_better([1, 3], [1, 2]) == (2.5 / 4, None, None)
    for a, b in zip(samples(10)[::2], samples(10)[1::2], strict=True):
        expected = stats.mannwhitneyu(a, b).statistic / (len(a) * len(b))
        assert statistics.probability_better(a, b).value == pytest.approx(expected)


def test_probability_interval_agrees_with_scipy():
    rng = np.random.default_rng(4)
    a, b = rng.normal(0.5, 1, 14), rng.normal(0, 1, 11)

    def wins(a, b, axis):
        return (a[..., :, None] > b[..., None, :]).mean(axis=(-1, -2))

    expected = stats.bootstrap((a, b), wins, method="percentile", rng=0).confidence_interval
    assert statistics.probability_better(a, b)[1:] == pytest.approx(expected, abs=0.02)


def test_p_value_is_the_exact_mann_whitney_test():
    rng = np.random.default_rng(5)
    assert statistics.p_value([6, 7, 8, 9, 10], [1, 2, 3, 4, 5]) == pytest.approx(2 / 252)
    for sizes, tolerance in [((5, 5), 1e-12), ((4, 7), 1e-12), ((15, 12), 0.01)]:
        a, b = rng.normal(0.7, 1, sizes[0]), rng.normal(0, 1, sizes[1])
        expected = stats.mannwhitneyu(a, b, method="exact").pvalue
        assert statistics.p_value(a, b) == pytest.approx(expected, abs=tolerance)


def test_p_value_with_ties():
    a, b = [500, 500, 500, 500, 480], [500, 500, 300, 200, 480]
    expected = stats.mannwhitneyu(a, b, method=stats.PermutationMethod()).pvalue
    assert statistics.p_value(a, b) == pytest.approx(expected)
    assert statistics.p_value([500] * 5, [500] * 5) == 1


def test_too_few_seeds_give_no_interval():
    assert statistics.mean([1, 2]) == (1.5, None, None)
    assert statistics.interquartile_mean([4]) == (4, None, None)


def test_an_interval_ignores_order_and_global_random_state():
    np.random.seed(0)
    assert statistics.mean([3, 1, 4, 1, 5]) == statistics.mean([5, 4, 3, 1, 1])
    assert np.random.random() == np.random.RandomState(0).random()


@pytest.mark.parametrize("scores", [[], [1, np.nan], [np.inf], [[1, 2]], ["a"], 3.0])
def test_bad_scores_are_refused(scores):
    with pytest.raises(TrimtabError, match="finite numbers"):
        statistics.mean(scores)


def test_mean_curve_uses_the_seeds_that_reach_each_point():
    curves = np.random.default_rng(6).normal(size=(12, 4))
    curves[8:, 1] = curves[2:, 2] = curves[:, 3] = np.nan
    middle, low, high = statistics.mean_curve(curves)
    for point, seeds in enumerate([12, 8]):
        assert (middle[point], low[point], high[point]) == pytest.approx(
            statistics.mean(curves[:seeds, point]), abs=0.08
        )
    assert middle[2] == curves[:2, 2].mean()
    assert np.isnan([low[2], high[2], middle[3]]).all()


def test_curve_measures_by_hand():
    strengths = np.array([6.0, 12.0, 9.0])
    assert statistics.sample_efficiency(strengths) == pytest.approx(
        (6 + 12 / 2 + 9 / 3) / (1 + 1 / 2 + 1 / 3)
    )
    assert statistics.stability(strengths) == pytest.approx(1 - 3 / 18)
    assert statistics.stability(np.sort(strengths)) == 1
    # Standard deviations 1 and 2; means 10 and 20.
    assert statistics.consistency(np.array([[9.0, 18], [10, 20], [11, 22]])) == pytest.approx(1 - 2 * 3 / 30)


def test_ratios_are_undefined_without_strength_or_a_second_seed():
    assert statistics.stability(np.array([-1.0, -2.0, 5.0])) is None
    assert statistics.consistency(np.array([[-1.0], [-2.0]])) is None
    assert statistics.consistency(np.array([[1.0, 2.0]])) is None
