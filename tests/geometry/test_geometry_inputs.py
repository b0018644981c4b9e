"""One contract over every analysis, and the errors that bad input gets."""

import numpy as np
import pandas as pd
import pytest
import torch
from planted_geometry import activations, groups, study
from threadpoolctl import threadpool_info, threadpool_limits

import refusal_subspace as rs
from refusal_subspace.geometry import gram
from refusal_subspace.values.errors import TooFewPrompts


def sides(acts):
    return groups(acts)[::2]


def fitted(acts):
    return rs.diff_in_means(*groups(acts)[1:])


ANALYSES = {
    "projection_gap": lambda acts, **kw: rs.projection_gap(*sides(acts), **kw),
    "given gap": lambda acts, **kw: rs.projection_gap(*sides(acts), fitted(acts), **kw),
    "direction_norms": lambda acts, **kw: rs.direction_norms(*sides(acts), **kw),
    "contrast_cosine": lambda acts, **kw: rs.contrast_cosine(sides(acts), groups(acts)[1:], **kw),
    "auroc": lambda acts, **kw: rs.auroc(*sides(acts), fitted(acts), **kw),
    "answered centre": lambda acts, **kw: rs.dimensionality(
        acts, by="task", centre="answered", **kw
    ),
    "curvature": lambda acts, **kw: rs.curvature(acts, neighbours=4, **kw),
} | {
    name: getattr(rs, name)
    for name in (
        "centroid_distances",
        "behaviour_distances",
        "silhouette",
        "task_cosines",
        "probe",
        "dimensionality",
        "explained_variance",
        "recovery_diagnostics",
    )
}


@pytest.fixture(scope="module")
def acts():
    return study(np.random.default_rng(0), width=10, contents=(8, 8, 10))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
class TestEveryAnalysis:
    def test_gives_a_seeded_tidy_table(self, acts, analyse, tmp_path):
        found = analyse(acts, resamples=10)
        assert set(found.layer) == {1}
        estimate = found["cumulative" if "cumulative" in found else "score"]
        assert ((found.low <= estimate + 1e-9) & (estimate <= found.high + 1e-9)).all()
        found.to_parquet(tmp_path / "table")
        pd.testing.assert_frame_equal(
            pd.read_parquet(tmp_path / "table"), analyse(acts, resamples=10)
        )

    def test_no_resamples_gives_no_interval_or_null(self, acts, analyse):
        found = analyse(acts, resamples=0)
        assert len(found)
        assert found.filter(regex="low|high|null").isna().all(axis=None)

    def test_an_undefined_layer_gives_no_rows(self, acts, analyse):
        found = analyse(acts, layers=0, resamples=2)
        assert found.empty
        assert "low" in found

    def test_names_a_wrong_layer(self, acts, analyse):
        with pytest.raises(ValueError, match="no layer 7"):
            analyse(acts, layers=[7])

    def test_refuses_one_prompt(self, acts, analyse):
        with pytest.raises(TooFewPrompts, match=r"there are [01]"):
            analyse(acts.take([0]))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("contents", [(1, 1, 1), (1, 2, 6), (2, 3, 2), (3, 3, 3)])
@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_tiny_groups_give_a_finite_score_or_too_few_prompts(analyse, contents):
    try:
        found = analyse(study(np.random.default_rng(0), width=10, contents=contents), resamples=6)
    except TooFewPrompts:
        return
    assert np.isfinite(found["cumulative" if "cumulative" in found else "score"]).all()


def test_a_lone_prompt_is_named_or_left_out(acts):
    lone = acts.take(np.r_[0:17, 32:52])
    with pytest.raises(TooFewPrompts, match="group='harmful_refusal' has 1"):
        rs.silhouette(lone, "group")
    with pytest.raises(TooFewPrompts, match="harmful_refusal, and there are 1"):
        rs.dimensionality(lone, by="group")
    assert {group for group, _ in rs.refusal_directions(lone)} == {"over_refusal"}
    with pytest.raises(TooFewPrompts, match="2 tasks"):
        rs.task_cosines(lone.where(task="task 0"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda a: rs.probe(a, "tsak"), ValueError, "Did you mean 'task'"),
        (lambda a: rs.silhouette(a, metric="cosin"), ValueError, "Did you mean 'cosine'"),
        (lambda a: rs.dimensionality(a, centre="answer"), ValueError, "Did you mean 'answered'"),
        (lambda a: rs.project(fitted(a), a), TypeError, "order of the arguments"),
        (lambda a: rs.project(a, fitted(a).moved(site="mlp_out")), ValueError, "different sites"),
        (lambda a: rs.contrast_cosine(fitted(a), fitted(a)), TypeError, "rs.cosine"),
        (lambda a: rs.diff_in_means(*sides(a), within="content"), TooFewPrompts, "within=None"),
        (lambda a: rs.roc(*sides(a), fitted(a)), ValueError, "Pick one"),
        (lambda a: rs.subspace(a, 0), ValueError, "Layer 0 is undefined"),
        (lambda a: rs.subspace(a.take([0, 1, 2]), 1, rank=3), ValueError, "from 1 to 2"),
        (lambda a: rs.isomap_direction(a.take([0, 1] * 9)), TooFewPrompts, "and has 2"),
        (lambda a: rs.isomap_direction(a, neighbours=3, radius=1), ValueError, "not both"),
        (lambda a: rs.isomap_direction(a, radius=1e-3), ValueError, "no neighbour"),
        (lambda a: rs.sweep_size(*sides(a), 1, sizes=[900]), TooFewPrompts, "450 harmful"),
        (lambda a: rs.sweep_imbalance(*sides(a), 1, shares=[20]), ValueError, "between 0 and 1"),
    ],
)
def test_bad_input(acts, call, error, message):
    with pytest.raises(error, match=message):
        call(acts)


def test_quadratic_methods_refuse_many_prompts_and_linear_ones_do_not():
    rows = gram.MAX_PROMPTS + 2
    x = np.random.default_rng(0).normal(size=(rows, 4)) + np.outer(
        np.arange(rows) % 2, [9, 0, 0, 0]
    )
    acts = activations(x, task=np.arange(rows) % 2)
    for analyse in (
        rs.silhouette,
        rs.probe,
        rs.isomap_direction,
        rs.centroid_distances,
        rs.dimensionality,
    ):
        with pytest.raises(ValueError, match="at most 6,000"):
            analyse(acts)
    r = rs.diff_in_means(acts.where(task=1), acts.where(task=0))
    assert rs.cosine(rs.pca_direction(acts), r).score[0] > 0.999
    assert rs.curvature(acts, size=50, resamples=0).n[0] == 50


def test_small_analyses_use_one_thread_and_restore_the_limit(acts):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def failing(_):
        raise RuntimeError(threads())

    with threadpool_limits(2):
        before = threads()
        with pytest.raises(RuntimeError, match=r"^\{1\}$"):
            rs.recovery_diagnostics(acts, failing)
        assert threads() == before


def test_bfloat16_layers_keep_their_numbers_and_their_values():
    values = (torch.randn(400, 2, 8, generator=torch.Generator().manual_seed(0)) + 50).bfloat16()
    acts = rs.Activations(values, layers=[5, 9])
    r = rs.diff_in_means(acts.take(slice(200)), acts.take(slice(200, 400)), layers=9)
    expected = values[:200, 1].double().mean(0) - values[200:, 1].double().mean(0)
    assert r.layer == 9
    assert torch.allclose(r.raw[0].double(), expected, atol=1e-5)
