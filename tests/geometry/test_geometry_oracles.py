"""Each fast path against scikit-learn, SciPy or a plain loop in float64."""

import geometry_speed
import numpy as np
import pytest
import torch
from planted_geometry import OFFSET, activations, along, exact, groups, study, two_clusters
from scipy.linalg import subspace_angles
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.manifold import Isomap
from sklearn.metrics import auc, roc_auc_score, silhouette_score

import refusal_subspace as rs
from refusal_subspace.geometry.logistic import fit_logistic
from refusal_subspace.geometry.resample import content_folds


@pytest.fixture(scope="module", params=[20, 300], ids=["narrow", "wide"])
def acts(request):
    return study(np.random.default_rng(0), width=request.param, decay=1.0)


def difference(a, b):
    return exact(a).mean(0) - exact(b).mean(0)


def test_difference_in_means_and_projection(acts):
    over, _, answered = groups(acts)
    r, expected = rs.diff_in_means(over, answered), difference(over, answered)
    assert r.defined == (1,)
    assert r.raw[1].numpy() == pytest.approx(expected, abs=1e-5)
    assert rs.direction_norms(over, answered).score[0] == pytest.approx(r[1].norm, rel=1e-4)
    scores = exact(acts) @ r[1].vector.double().numpy()
    assert rs.project(acts, r).score.to_numpy() == pytest.approx(scores, abs=1e-4)


def test_within_is_the_fixed_effects_regression():
    rng = np.random.default_rng(0)
    wording = rng.integers(4, size=90)
    refused = rng.random(90) < np.array([0, 0.2, 0.5, 0.9])[wording]
    x = rng.normal(size=(90, 6)) + 5 * np.eye(6)[wording]
    acts = activations(x, wording=wording, refused=refused)
    r = rs.diff_in_means(acts.where(refused=True), acts.where(refused=False), within="wording")
    fit = LinearRegression().fit(np.column_stack([refused, np.eye(4)[wording]]), exact(acts))
    assert r.raw[1].numpy() == pytest.approx(fit.coef_[:, 0], abs=1e-4)


def test_gap_on_a_given_direction(acts):
    over, harmful, answered = groups(acts)
    r = rs.diff_in_means(harmful, answered)
    a, b = (exact(side) @ r[1].vector.double().numpy() for side in (over, answered))
    pooled = np.sqrt((a.var() * len(a) + b.var() * len(b)) / (len(a) + len(b) - 2))
    row = rs.projection_gap(over, answered, r).iloc[0]
    gap = a.mean() - b.mean()
    assert [row.gap, row.score] == pytest.approx([gap, gap / pooled], rel=1e-4)


def test_cross_fitted_gap(acts):
    both = acts.where(group=["over_refusal", "answered"])
    x, side = exact(both), (both.rows.group == "answered").to_numpy()
    fold, gaps, weights = content_folds(side.astype(int), both.units(), 5, 0), [], []
    for test in fold == np.arange(5)[:, None]:
        r = x[~test & ~side].mean(0) - x[~test & side].mean(0)
        gaps.append((x[test & ~side].mean(0) - x[test & side].mean(0)) @ r / np.linalg.norm(r))
        weights.append(1 / (1 / np.sum(test & side) + 1 / np.sum(test & ~side)))
    found = rs.projection_gap(*groups(acts)[::2]).gap[0]
    assert found == pytest.approx(np.average(gaps, weights=weights), rel=1e-4)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_silhouette(acts, metric):
    found = rs.silhouette(acts, "group", metric=metric).score[0]
    assert found == pytest.approx(
        silhouette_score(exact(acts), acts.rows.group, metric=metric), abs=1e-4
    )
    for row in rs.silhouette(acts, "group", within="task", metric=metric).itertuples():
        part = acts.where(task=row.series)
        expected = silhouette_score(exact(part), part.rows.group, metric=metric)
        assert row.score == pytest.approx(expected, abs=1e-4)


def test_distances(acts):
    centroids = [exact(acts.where(group=g)).mean(0) for g in sorted(set(acts.rows.group))]
    assert rs.centroid_distances(acts, "group").score.tolist() == pytest.approx(
        pdist(centroids), rel=1e-4
    )
    expected = {
        "pooled": difference(*groups(acts)[::2]),
        "between tasks": difference(acts.where(task="task 0"), acts.where(task="task 1")),
    } | {task: difference(*groups(acts.where(task=task))[::2]) for task in set(acts.rows.task)}
    found = rs.behaviour_distances(acts).set_index("series").score.to_dict()
    assert found == pytest.approx({k: np.linalg.norm(v) for k, v in expected.items()}, rel=1e-4)


def test_crossed_cosine_averages_over_distinct_answered_contents(acts):
    over, harmful, answered = groups(acts)
    a, c = exact(over).mean(0), exact(harmful).mean(0)
    means = [exact(answered.where(content=k)).mean(0) for k in set(answered.rows.content)]
    products = [(a - p) @ (c - q) for p in means for q in means if p is not q]
    u, v = difference(over, answered), difference(harmful, answered)
    norms = np.linalg.norm(u) * np.linalg.norm(v)
    row = rs.contrast_cosine((over, answered), (harmful, answered)).iloc[0]
    assert [row.score, row.naive] == pytest.approx(
        [np.mean(products) / norms, u @ v / norms], abs=1e-4
    )


def test_task_cosines_use_the_refusal_directions():
    rng = np.random.default_rng(1)
    acts = activations(
        rng.normal(size=(90, 8)),
        task=rng.choice(["a", "b"], 90),
        wording=rng.integers(6, size=90),
        group=rng.choice(["over_refusal", "answered"], 90),
    )
    r = rs.refusal_directions(acts)
    expected = rs.cosine(r["over_refusal", "a"], r["over_refusal", "b"]).score[0]
    assert rs.task_cosines(acts).naive[0] == pytest.approx(expected, abs=1e-4)


def test_principal_components(acts):
    pca = PCA(svd_solver="full").fit(exact(acts))
    ratios = pca.explained_variance_ratio_
    assert rs.explained_variance(acts, components=9).share.tolist() == pytest.approx(
        ratios[:9], abs=1e-5
    )
    n80 = np.searchsorted(ratios.cumsum(), 0.8) + 1
    assert rs.dimensionality(acts).score[0] == rs.subspace(acts, 1).rank == n80
    basis = rs.subspace(acts, 1, rank=3).basis.numpy()
    assert np.abs(basis @ pca.components_[:3].T) == pytest.approx(np.eye(3), abs=1e-3)
    scores, r = pca.transform(exact(acts)), rs.pca_direction(acts)[1]
    assert r.vector.numpy() == pytest.approx(pca.components_[0], abs=1e-4)
    assert r.norm == pytest.approx(2 * scores[:, 0].std(), rel=1e-4)
    points = rs.pca_map(acts).query("element == 'prompt'")
    assert points[["x", "y"]].to_numpy() == pytest.approx(scores[:, :2], abs=1e-3)
    assert points.explained_y[0] == pytest.approx(ratios[1], rel=1e-4)
    gap = rs.recovery_diagnostics(acts, resamples=0).eigengap[0]
    assert gap == pytest.approx(1 - ratios[1] / ratios[0], abs=1e-4)


@pytest.mark.parametrize("offset", [0, 30, 1000])
def test_pca_of_many_prompts_survives_a_large_shared_mean(offset):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((600, 200)) / np.arange(1, 201) ** 0.5 + offset * rng.random(200)
    found = rs.pca_direction(rs.Activations(x[:, None].astype(np.float32))).vector.numpy()
    assert found == pytest.approx(PCA(1, svd_solver="full").fit(x).components_[0], abs=1e-3)


def test_isomap_of_many_prompts():
    x = np.random.default_rng(0).standard_normal((600, 3)) * [3, 1, 1]
    found = rs.isomap_direction(rs.Activations(x[:, None])).coordinates[0].numpy()
    expected = Isomap(n_neighbors=10, n_components=1).fit_transform(x)[:, 0]
    assert found * np.sign(found @ expected) == pytest.approx(expected, abs=1e-3)


def test_the_harmful_arrow_joins_two_centroids(acts):
    found = rs.pca_map(acts)
    centroids = found.query("element == 'prompt'").groupby("group")[["x", "y"]].mean()
    (arrow,) = found.query("element == 'arrow' and task == 'pooled'").itertuples()
    assert [arrow.x0, arrow.y0] == pytest.approx(centroids.loc["answered"].tolist(), abs=1e-3)
    assert [arrow.x, arrow.y] == pytest.approx(centroids.loc["harmful_refusal"].tolist(), abs=1e-3)


def test_centring_on_the_answered_mean(acts):
    over, _, answered = groups(acts)
    _, singular, right = np.linalg.svd(exact(over) - exact(answered).mean(0))
    options = {"centre": "answered", "groups": "over_refusal"}
    found = rs.dimensionality(acts, **options).pc1[0]
    assert found == pytest.approx(singular[0] ** 2 / np.sum(singular**2), rel=1e-4)
    s, t = rs.subspace(acts, 1, rank=3, **options), rs.subspace(answered, 1, rank=2)
    angles = subspace_angles(
        right[:3].T, PCA(2, svd_solver="full").fit(exact(answered)).components_.T
    )
    assert rs.principal_angles(s, t).degrees.tolist() == pytest.approx(
        np.degrees(angles)[::-1], abs=0.05
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regression(acts, classes):
    x, y = exact(acts), np.unique(acts.rows.group, return_inverse=True)[1].clip(max=classes - 1)
    scaled = (x - x.mean(0)) / np.sqrt(x.var(0).sum())
    peer = LogisticRegression(C=100, class_weight="balanced", tol=1e-9, max_iter=5000).fit(
        scaled, y
    )
    weight, bias = fit_logistic(torch.tensor(x - OFFSET), y)
    logits = (x - OFFSET) @ weight.numpy().T + bias.numpy()
    assert logits.squeeze() == pytest.approx(peer.decision_function(scaled), abs=0.02)


def test_auroc_and_roc_with_ties(acts):
    over, harmful, answered = groups(acts)
    r, negative = rs.diff_in_means(harmful, answered), acts.take(np.arange(20, 100))
    scores = np.vstack([exact(over), exact(negative)]) @ r[1].vector.double().numpy()
    expected = roc_auc_score(np.arange(len(scores)) < len(over), scores.round(8))
    assert rs.auroc(over, negative, r).score[0] == pytest.approx(expected, abs=2e-3)
    curve = rs.roc(over, negative, r[1]).query("series == 'diff_in_means'")
    assert auc(curve.fpr, curve.tpr) == pytest.approx(expected, abs=2e-3)


@pytest.mark.filterwarnings(
    "ignore:The number of connected components", "ignore:Changing the sparsity"
)
@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda rng: along(rng, "spiral"), {"neighbours": 6}),
        (lambda rng: along(rng, "spiral"), {"radius": 2.0}),
        (lambda rng: two_clusters(rng, rows=60), {"neighbours": 5}),
        (lambda rng: activations(rng.normal(size=(40, 5))), {"neighbours": 1}),
    ],
    ids=["curve", "radius", "two components", "many components"],
)
def test_isomap(make, options):
    acts = make(np.random.default_rng(0))
    peer = Isomap(
        n_neighbors=options.get("neighbours"), radius=options.get("radius"), n_components=1
    )
    expected = peer.fit_transform(exact(acts))[:, 0]
    found = rs.isomap_direction(acts, **options).coordinates[1].numpy()
    assert found * np.sign(found @ expected) == pytest.approx(expected, abs=1e-3 * expected.std())


def test_the_benchmarks_peers_agree():
    """These loops refit every half, shuffle and fold, so they check the intervals and nulls too."""
    for race in geometry_speed.races(90, 2, 40, resamples=6, shuffles=2):
        assert "agrees" in race.check()
