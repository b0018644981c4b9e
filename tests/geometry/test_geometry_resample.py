import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from refusal_subspace.geometry import resample

ROWS = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9)), min_size=4, max_size=40).map(
    lambda rows: np.array(rows).T
)


@pytest.mark.parametrize("hits", [0, 1, 7, 20])
def test_independent_rates_get_wilsons_interval(hits):
    expected = stats.binomtest(hits, 20).proportion_ci(method="wilson")
    assert resample.mean_interval(np.arange(20) < hits) == pytest.approx((hits / 20, *expected))


def test_independent_means_get_the_t_interval():
    x = np.random.default_rng(0).normal(size=15)
    assert resample.mean_interval(x)[1:] == pytest.approx(
        stats.ttest_1samp(x, 0).confidence_interval()
    )


@pytest.mark.parametrize("hits", [0, 7, 20])
def test_copies_of_a_content_do_not_narrow_a_rate(hits):
    x = np.arange(20) < hits
    _, low, high = resample.mean_interval(x)
    _, low_copied, high_copied = resample.mean_interval(x.repeat(9), np.arange(20).repeat(9))
    assert 0 < high - low <= high_copied - low_copied + 1e-12


def test_clustered_rates_are_covered():
    rng, units = np.random.default_rng(0), np.arange(30).repeat(6)
    rates = [
        resample.mean_interval(rng.random(180) < rng.beta(0.5, 2, 30)[units], units)
        for _ in range(400)
    ]
    assert 0.9 <= np.mean([low <= 0.2 <= high for _, low, high in rates]) <= 0.99


def test_no_values_and_mismatched_units():
    assert np.isnan(resample.mean_interval([], [])).all()
    with pytest.raises(ValueError, match="one unit for each"):
        resample.mean_interval([1, 0], [0])


@given(ROWS)
def test_a_content_is_never_split(rows):
    labels, units = rows
    same = units[:, None] == units
    masks = resample.halves(labels, units, 4, 0)
    for each in (*masks, resample.content_folds(labels, units, 3, 0)):
        assert (each[:, None] == each)[same].all()
    assert not (masks[::2] & masks[1::2]).any()


@given(ROWS)
def test_shuffles_keep_the_mix_of_labels_in_contents(rows):
    labels, units = rows

    def mixes(row):
        return sorted(sorted(set(row[units == unit])) for unit in set(units))

    for original in (labels, units % 3):
        assert all(
            mixes(row) == mixes(original) for row in resample.shuffled(original, units, 3, 0)
        )


def test_halves_give_the_standard_error_of_a_mean():
    x = np.random.default_rng(0).normal(size=200)
    masks = resample.halves(np.zeros(200, int), np.arange(200), 4000, 0)
    margin = resample.half_margin(masks @ x / 100, 200)
    assert margin == pytest.approx(1.97 * stats.sem(x), rel=0.05)
