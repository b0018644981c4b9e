"""In simulation, 95% intervals cover the truth 90-99% of the time."""

from collections import defaultdict

import numpy as np
import pytest
from planted_geometry import axis, groups, study
from scipy.stats import norm

import refusal_subspace as rs

REPEATS = 150
WIDTH, DECAY = 500, 1.0


def intervals(acts, seed):
    over, harmful, answered = groups(acts)
    options = {"layers": 1, "resamples": 60, "seed": seed}
    fixed = rs.Direction.from_raw(axis(2, WIDTH) + 2 * axis(0, WIDTH), layers=1)
    return {
        "norm": rs.direction_norms(over, answered, **options),
        "cosine": rs.contrast_cosine((over, answered), (harmful, answered), **options),
        "silhouette": rs.silhouette(acts, "group", **options),
        "gap": rs.projection_gap(over, answered, **options),
        "n80": rs.dimensionality(over, **options | {"resamples": 20}),
        "auroc": rs.auroc(over, answered, fixed, resamples=1),
        "probe": rs.probe(
            acts.where(group=["harmful_refusal", "answered"]), "group", **options | {"resamples": 1}
        ),
    }


@pytest.fixture(scope="module")
def repeats():
    rows = defaultdict(list)
    for seed in range(REPEATS):
        acts = study(np.random.default_rng(seed), width=WIDTH, decay=DECAY, signal=0.7)
        for name, table in intervals(acts, seed).items():
            rows[name].append(table.iloc[0])
    return rows


def true_auroc():
    variance = 2 * np.arange(1, WIDTH + 1) ** -DECAY / np.sum(np.arange(1, WIDTH + 1) ** -DECAY)
    return norm.cdf(0.7 * 0.6 / np.sqrt(2 * (variance[2] + 4 * variance[0])))


@pytest.mark.parametrize(
    ("name", "column", "truth"),
    [
        ("norm", "corrected", 0.7),
        ("cosine", "corrected", 0.6),
        ("auroc", "score", true_auroc()),
        # These intervals are for the statistic's mean over studies of this size.
        *(
            (name, "score", None)
            for name in ("norm", "cosine", "silhouette", "gap", "n80", "probe")
        ),
        ("gap", "gap", None),
        ("n80", "pc1", None),
    ],
)
def test_coverage_with_far_more_dimensions_than_prompts(repeats, name, column, truth):
    prefix = "" if column == "score" else f"{column}_"
    score, low, high = np.array(
        [[row[column], row[f"{prefix}low"], row[f"{prefix}high"]] for row in repeats[name]]
    ).T
    truth = score.mean() if truth is None else truth
    assert 0.9 <= np.mean((low <= truth) & (truth <= high)) <= 0.99
