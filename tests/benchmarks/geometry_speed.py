"""Geometry beside scikit-learn loops that do the same work, with the same controls.

The peers get every saving that scikit-learn allows: float32, distances computed once a layer, each
fold's features sliced once and reduced to the prompts' span, and no repeated input checks. They use
the same halves, shuffles and folds as ours, so the silhouette's interval and the nulls agree too.
"""

import warnings
from functools import partial

import numpy as np
import pandas as pd
import sklearn
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.manifold import Isomap
from sklearn.metrics import pairwise_distances, silhouette_score
from timing import Race

import refusal_subspace as rs
from refusal_subspace.geometry import resample

TASKS = 5


def planted(prompts, layers, d_model, seed):
    """Contents in five overlapping tasks, with a power-law spectrum and a large shared mean."""
    rng = np.random.default_rng(seed)
    content, task = np.divmod(np.arange(prompts), TASKS)
    scale = (np.arange(1, d_model + 1) ** -0.5).astype(np.float32)

    def draw(count):
        return rng.standard_normal((count, d_model), np.float32) * scale

    values = np.empty((layers, prompts, d_model), np.float32)
    for layer in values:
        layer[:] = draw(prompts) + draw(content.max() + 1)[content] + 20 * draw(1)
        layer += 0.06 * draw(TASKS)[task] + draw(2)[content % 2]
    return rs.Activations(values.swapaxes(0, 1), pd.DataFrame({"content": content, "task": task}))


def centred_layers(acts):
    for layer in acts.layers:
        x = acts.layer(layer).numpy()
        yield x - x.mean(0)


def rotated_layers(acts):
    """With far fewer prompts than dimensions, one lossless rotation makes every refit cheaper."""
    for x in centred_layers(acts):
        yield PCA(svd_solver="full").fit_transform(x) if 2 * len(x) < x.shape[1] else x


def silhouette_loop(acts, resamples):
    task, units = acts.rows.task.to_numpy(), acts.units()
    masks = resample.halves(task, units, resamples, 0)
    shuffles = resample.shuffled(task, units, resamples, 0)
    score = partial(silhouette_score, metric="precomputed")
    for x in centred_layers(acts):
        distances = pairwise_distances(x)
        halved = np.array([score(distances[m].compress(m, axis=1), task[m]) for m in masks])
        whole = score(distances, task)
        yield {
            "score": whole,
            "low": whole - resample.half_margin(halved, resample.fewest_contents(task, units)),
        } | resample.null_summary(np.array([score(distances, labels) for labels in shuffles]))


def probe_loop(acts, shuffles):
    task, units = acts.rows.task.to_numpy(), acts.units()
    problems = np.vstack([task, resample.shuffled(task, units, shuffles, 0)])
    fold = resample.content_folds(task, units, 5, 0)
    model = LogisticRegression(C=100, class_weight="balanced", max_iter=1000)
    for x in rotated_layers(acts):
        x /= np.sqrt(x.var(0).sum())
        right = np.empty(problems.shape, dtype=bool)
        for test in fold == np.arange(5)[:, None]:
            seen, unseen = x[~test], x[test]
            for labels, row in zip(problems, right, strict=True):
                row[test] = model.fit(seen, labels[~test]).predict(unseen) == labels[test]
        scores = [
            np.mean(np.bincount(labels, row) / np.bincount(labels))
            for labels, row in zip(problems, right, strict=True)
        ]
        yield {"score": scores[0], "null": np.mean(scores[1:])}


def spectrum_loop(acts, resamples):
    """Each task's spectrum, and those of as many samples of four fifths as our jackknife takes."""
    rng, pca = np.random.default_rng(0), PCA(svd_solver="full")
    for task in range(TASKS):
        for x in rotated_layers(acts.where(task=task)):
            samples = [x] + [x[rng.permutation(len(x))[len(x) // 5 :]] for _ in range(resamples)]
            shares = [pca.fit(sample).explained_variance_ratio_ for sample in samples]
            n80 = [np.searchsorted(share.cumsum(), 0.8) + 1 for share in shares]
            yield {"score": n80[0], "pc1": shares[0][0]}


def pca_loop(acts, solver):
    pca = PCA(1, svd_solver=solver, random_state=0)
    return np.stack([pca.fit(acts.layer(layer).numpy()).components_[0] for layer in acts.layers])


def isomap_loop(acts):
    isomap = Isomap(n_neighbors=10, n_components=1, path_method="D", n_jobs=-1)
    return np.stack([isomap.fit_transform(x)[:, 0] @ x for x in centred_layers(acts)])


def unchecked(loop, *arguments):
    def run():
        with (
            sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            result = loop(*arguments)
            return result if isinstance(result, np.ndarray) else pd.DataFrame(result)

    return run


def largest_gap(ours, theirs):
    return np.abs(ours[theirs.columns].to_numpy() - theirs.to_numpy()).max()


def one_minus_cosine(ours, theirs):
    cosines = (ours.vectors.numpy() * theirs).sum(1) / np.linalg.norm(theirs, axis=1)
    return np.abs(1 - np.abs(cosines)).max()


def races(prompts, layers, d_model, resamples, shuffles, seed=0):
    acts, size = planted(prompts, layers, d_model, seed), f"{prompts} x {layers} layers x {d_model}"
    yield Race(
        f"silhouette, {size}",
        partial(rs.silhouette, acts, resamples=resamples),
        {"scikit-learn": unchecked(silhouette_loop, acts, resamples)},
        largest_gap,
        1e-4,
    )
    half = rs.Activations(acts.values[:, : layers // 2], acts.rows)  # The peer takes minutes.
    yield Race(
        f"probe, {prompts} x {layers // 2} layers x {d_model}",
        partial(rs.probe, half, resamples=shuffles),
        {"scikit-learn": unchecked(probe_loop, half, shuffles)},
        largest_gap,
        0.01 + 2 / prompts,  # Both solvers stop at a tolerance, so a few prompts may differ.
    )
    yield Race(
        f"dimensionality, {size}",
        partial(rs.dimensionality, acts, by="task", resamples=resamples // 5),
        {"scikit-learn": unchecked(spectrum_loop, acts, resamples // 5)},
        largest_gap,
        1e-4,
    )
    yield Race(
        f"pca_direction, {size}",
        partial(rs.pca_direction, acts),
        {f"scikit-learn {s}": unchecked(pca_loop, acts, s) for s in ("arpack", "randomized")},
        one_minus_cosine,
        1e-3,
    )
    yield Race(
        f"isomap_direction, {size}",
        partial(rs.isomap_direction, acts),
        {"scikit-learn": unchecked(isomap_loop, acts)},
        one_minus_cosine,
        1e-3,
    )
