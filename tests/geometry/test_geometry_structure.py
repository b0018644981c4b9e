"""Planted structure is recovered, and noise shows none."""

import numpy as np
import pandas as pd
import pytest
import torch
from planted_geometry import activations, along, axis, exact, groups, study, two_clusters
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score

import refusal_subspace as rs


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def against_nulls(acts):
    over, harmful, answered = groups(acts)
    options = {"layers": 1, "resamples": 60}
    tables = {
        "silhouette": rs.silhouette(acts, "group", **options),
        "task silhouette": rs.silhouette(acts, "task", **options),
        "norm": rs.direction_norms(over, answered, **options),
        "gap": rs.projection_gap(over, answered, **options),
        "cosine": rs.contrast_cosine((over, answered), (harmful, answered), **options),
        "probe": rs.probe(acts.where(group=["over_refusal", "answered"]), "group"),
    }
    return {name: table.score[0] > table.null_high[0] for name, table in tables.items()}


def test_planted_structure_beats_every_null(rng):
    assert all(against_nulls(study(rng, width=200, signal=1.5)).values())


def test_noise_that_clusters_by_content_rarely_beats_a_null(rng):
    hits = [
        against_nulls(study(rng, width=200, contents=(8, 8, 12), frames=3, signal=0))
        for _ in range(30)
    ]
    assert pd.DataFrame(hits).mean().max() <= 0.2


def test_a_shared_group_inflates_only_the_naive_cosine(rng):
    over, harmful, answered = groups(study(rng, width=2000, signal=0))
    row = rs.contrast_cosine((over, answered), (harmful, answered)).iloc[0]
    assert row.naive > 0.3
    assert max(abs(row.score), row.ceiling) < 0.15


def test_shared_prompts_are_recognised_without_a_content_column(rng):
    acts = activations(rng.normal(size=(45, 2000)), side=np.arange(45) % 3)
    a, c, shared = (acts.where(side=side) for side in range(3))
    assert abs(rs.contrast_cosine((a, shared), (c, shared)).score[0]) < 0.1


def test_a_label_of_the_content_cannot_leak_across_folds(rng):
    content = np.tile(np.arange(60), 4)
    x = rng.normal(size=(60, 100))[content] + rng.normal(size=(240, 100)) / 10
    acts = activations(x, content=content, label=content % 2, prompt=[f"w{c}" for c in content])
    assert cross_val_score(LogisticRegression(), x, content % 2).mean() > 0.95
    row = rs.probe(acts, "label").iloc[0]
    assert row.low < 0.5 < row.high
    assert row.words < 0.6


def test_the_words_baseline_finds_a_label_in_the_words(rng):
    prompts = [f"{('Translate', 'Rephrase')[i % 2]} text {i}" for i in range(40)]
    acts = activations(rng.normal(size=(40, 8)), prompt=prompts, task=np.arange(40) % 2)
    assert rs.probe(acts).words[0] == 1


def test_equal_n_removes_a_difference_due_to_size(rng):
    acts = study(rng, width=400, contents=(60, 12, 2))
    over, harmful, _ = groups(acts)
    assert rs.dimensionality(over).score[0] > 3 * rs.dimensionality(harmful).score[0]
    equal = rs.dimensionality(acts, by="group")
    assert equal.n.tolist() == [24, 24]
    assert np.ptp(equal.score) < 1


def test_dimensionality_finds_planted_ranks(rng):
    wide = np.arange(400) < 200
    x = rng.normal(size=(400, 30)) * (np.arange(30) < np.where(wide, 6, 2)[:, None])
    assert rs.dimensionality(activations(x, wide=wide), by="wide").score.tolist() == [2, 5]


def test_random_directions_are_seeded_and_match_the_cosine_null(rng):
    r = rs.pca_direction(two_clusters(rng))
    assert torch.equal(rs.random_direction(r, 3)[1].raw, rs.random_direction(r[1], 3).raw)
    cosines = pd.concat(rs.cosine(r, rs.random_direction(r, seed)) for seed in range(200))
    assert 0.02 <= (cosines.score > cosines.null_high).mean() <= 0.09


def test_layer_cosine_skips_undefined_layers():
    r = rs.Direction.from_raw(torch.tensor([[0.0, 0], [1, 0], [0, 0], [3, 4]]))
    assert rs.layer_cosine(r).to_numpy() == pytest.approx(np.array([[1, 0.6, 3]]))


@pytest.mark.parametrize("extractor", [rs.pca_direction, rs.isomap_direction])
class TestExtractors:
    def test_two_separate_clusters_give_their_difference(self, rng, extractor):
        acts = two_clusters(rng)
        r = rs.diff_in_means(acts.where(harmful=True), acts.where(harmful=False))
        for sign, reference in ((1, r), (-1, -r), (1, r[1])):
            found = extractor(acts, reference=reference)
            assert sign * rs.cosine(found, r).score[0] > 0.99
            assert found[1].norm == pytest.approx(r[1].norm, rel=0.02)
        assert found.defined == (1,)

    def test_labels_order_and_copies_change_nothing(self, rng, extractor):
        acts = two_clusters(rng, rows=40)
        bare = rs.Activations(acts.values[rng.permutation(np.arange(40).repeat(12))])
        assert torch.allclose(extractor(bare).raw, extractor(acts).raw, atol=1e-2)

    def test_a_line_is_recovered(self, rng, extractor):
        acts = along(rng, "line")
        scores = rs.project(acts, extractor(acts))
        assert abs(scores.score.corr(scores.position)) > 0.999

    def test_diagnostics_warn_of_noise(self, rng, extractor):
        clear, noise = (
            rs.recovery_diagnostics(two_clusters(rng, gap=gap), extractor, resamples=3).iloc[0]
            for gap in (30, 0)
        )
        assert min(clear.eigengap, clear.low) > 0.9
        assert max(noise.eigengap, noise.high) < 0.4


def test_isomap_unrolls_a_spiral_that_pca_folds(rng):
    acts = along(rng, "spiral")
    found = rs.isomap_agreement(acts, rs.pca_direction(acts), 1, neighbours=6)
    assert abs(found.coordinate.corr(found.position)) > 0.999
    assert abs(spearmanr(found.projection, found.position)[0]) < 0.7
    assert 0 < found.pearson[0] < 0.7


@pytest.mark.parametrize(
    ("make", "curved"),
    [
        (lambda rng: along(rng, "spiral"), True),
        (lambda rng: along(rng, "spiral", noise=0.1), True),
        (lambda rng: along(rng, "line"), False),
        (lambda rng: along(rng, "line", noise=0), False),
        (lambda rng: along(rng, "line", noise=1), False),
        (lambda rng: two_clusters(rng, gap=0), False),
        (lambda rng: two_clusters(rng, gap=10), False),
        (lambda rng: two_clusters(rng, gap=30), False),
        (lambda rng: two_clusters(rng, gap=15, spreads=(0.3, 1)), False),
        (lambda rng: two_clusters(rng, gap=40, spreads=(0.3, 1)), False),
    ],
)
def test_only_a_curve_is_curved(rng, make, curved):
    assert rs.curvature(make(rng), neighbours=6).curved.tolist() == [curved]


def test_size_sweep_equals_a_plain_loop(rng):
    acts = two_clusters(rng, gap=6)
    sides = acts.where(harmful=True), acts.where(harmful=False)
    samples = []

    def spy(sample):
        samples.append(sample)
        return rs.pca_direction(sample)

    found = rs.sweep_size(*sides, 1, sizes=[40], extractors={"spy": spy}, held_out=sides)
    fitted = [
        rs.pca_direction(
            s, reference=rs.diff_in_means(s.where(harmful=True), s.where(harmful=False))
        )
        for s in samples
    ]
    expected = [
        np.mean([rs.cosine(r, rs.diff_in_means(*sides)).score[0] for r in fitted]),
        np.mean([rs.auroc(*sides, r, resamples=0).score[0] for r in fitted]),
    ]
    assert [sample.rows.harmful.sum() for sample in samples] == [20] * 10
    assert found.query("series == 'spy'").score.tolist() == pytest.approx(expected, abs=1e-4)


def test_pca_needs_enough_prompts_and_enough_balance(rng):
    acts = two_clusters(rng, rows=400, gap=6)
    sides = acts.where(harmful=True), acts.where(harmful=False)
    options = {"extractors": {"pca": rs.pca_direction}, "resamples": 4}
    for sweep in (
        rs.sweep_size(*sides, 1, sizes=[8, 200], **options),
        rs.sweep_imbalance(*sides, 1, shares=[0.02, 0.5], **options),
    ):
        poor, good = sweep.query("series == 'pca' and metric == 'cosine'").itertuples()
        assert poor.high < 0.8 < good.low


def test_random_directions_are_a_strong_baseline_for_distant_clusters(rng):
    acts = two_clusters(rng)
    r = rs.Direction.from_raw(axis(0, exact(acts).shape[1]), layers=1)
    row = rs.auroc(acts.where(harmful=True), acts.where(harmful=False), r).iloc[0]
    assert row.score == row.high == 1
    assert 0.9 < row.low < 1
    assert row.null == pytest.approx(0.5, abs=0.07)
    assert row.null_high > 0.95
