"""Linear probes, cross-validated by content.

Each layer has one Gram matrix and each fold one factorisation, which serve the real labels and all
the shuffled ones together (see `logistic`).
"""

import numpy as np
import pandas as pd
from einops import rearrange
from jaxtyping import Bool, Float, Int
from sklearn.feature_extraction.text import CountVectorizer

from ..values import Activations
from ..values.errors import TooFewPrompts
from ..values.space import Layers
from .gram import centred, check_size, double_centred, gram
from .inputs import check_groups, classes, each_layer, table
from .logistic import PENALTY, solve, unit_kernel
from .resample import NAN, content_folds, mean_interval, null_summary, shuffled
from .threads import one_thread_if_small

# Folds share training prompts, so their errors are correlated. Doubling the variance restores the
# coverage of the interval in simulation.
OVERLAP = 2.0


@one_thread_if_small
def probe(
    acts: Activations,
    target: str = "task",
    *,
    folds: int = 5,
    penalty: float = PENALTY,
    layers: Layers = None,
    resamples: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """The held-out balanced accuracy of a logistic regression for a column, by layer.

    Examples:
        >>> scores = rs.probe(acts, target="task")
        >>> bool(scores.score.max() > scores.null_high.max())
        True

    For behaviour or refusal type, pass `acts.where(group=[...])` and `target="group"`.

    Args:
        acts: The prompts to probe.
        target: The column to predict.
        folds: The number of folds. All rows of a content fall in the same one.
        penalty: scikit-learn's `1 / C`, with each layer scaled to a mean squared norm of 1.
        resamples: The number of label shuffles. Each costs a cross-validation.

    Returns:
        `layer`, `series` (the target), `score`, `low`, `high`, `null` and `null_high` for shuffled
        labels, `words` (the same probe on the prompts' bags of words) and `n`.
    """
    check_groups(4, "probe", acts=acts)
    check_size(len(acts), "probe")
    if folds < 2 or penalty <= 0:
        raise ValueError(f"probe needs folds >= 2 and penalty > 0, not {folds} and {penalty}.")
    labels, names = classes(acts, target, "probe")
    units = acts.units()
    fold = content_folds(labels, units, folds, seed)
    for index, name in enumerate(names):
        if len(np.unique(fold[labels == index])) < 2:
            raise TooFewPrompts(
                f"probe needs each class in 2 or more folds, and {target}={name!r} has "
                f"{len(np.unique(units[labels == index]))} content(s), all in one."
            )
    problems = np.vstack([labels, shuffled(labels, units, resamples, seed)])
    counts = np.stack([np.bincount(row)[row] for row in problems])

    words = NAN
    if (bags := _word_products(acts)) is not None:
        right = _held_out_right(bags, problems[:1], fold, penalty)
        words = float(np.average(right[0], weights=1 / counts[0]))
    records = []
    for layer, x in each_layer(layers, acts):
        right = _held_out_right(gram(centred(x)), problems, fold, penalty)
        score, low, high = mean_interval(right[0], units, weights=1 / counts[0], inflation=OVERLAP)
        records.append(
            {"layer": layer, "series": target, "score": score, "words": words, "n": len(acts)}
            | ({"low": low, "high": high} if resamples else {"low": NAN, "high": NAN})
            | null_summary(np.average(right, weights=1 / counts, axis=1)[1:])
        )
    return table(records, "layer series score low high null null_high words n")


def _held_out_right(
    products: Float[np.ndarray, "row row"],
    labels: Int[np.ndarray, "problem row"],
    fold: Int[np.ndarray, " row"],
    penalty: float,
) -> Bool[np.ndarray, "problem row"]:
    kernel, count = unit_kernel(products), labels.max() + 1
    predicted = np.empty_like(labels)
    for index in np.unique(fold):
        test = fold == index
        from_train = kernel[~test]
        alpha = solve(from_train.compress(~test, axis=1), labels[:, ~test], count, penalty=penalty)
        logits = rearrange(alpha, "logit problem row -> (logit problem) row") @ from_train[:, test]
        logits = rearrange(logits, "(logit problem) row -> logit problem row", problem=len(labels))
        predicted[:, test] = logits[0] > 0 if count == 2 else logits.argmax(0)
    return predicted == labels


def _word_products(acts: Activations) -> Float[np.ndarray, "row row"] | None:
    """The centred Gram matrix of which words each prompt has, if the prompts differ in any."""
    if "prompt" not in acts.rows:
        return None
    counter = CountVectorizer(binary=True, token_pattern=r"\w+|[^\w\s]|^$", dtype=np.float32)
    bags = counter.fit_transform([str(prompt).strip() for prompt in acts.column("prompt")])
    products = (bags @ bags.T).toarray()
    return double_centred(products.astype(float)) if np.ptp(products) else None
