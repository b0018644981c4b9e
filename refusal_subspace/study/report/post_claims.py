"""The claims of the post on recovering the refusal direction without labels, each with its test."""

import pandas as pd
from scipy import stats

from ..result import Study
from .evidence import Claim, Evidence, NotTestable, above_null, mean, rows

LATE = "later half"
# The cosine or correlation from which a direction counts as recovered.
RECOVERED = 0.9
MODEST = 64
# Flatness can only be shown to within a margin: this share of variance, gained by a curve.
NEGLIGIBLE = 0.05


def _at_layer(study: Study, name: str) -> pd.DataFrame:
    """PCA's rows at the study's layer, and at the last token where there are several positions."""
    if study.facts["layer"] is None:
        raise NotTestable("No layer was chosen.")
    table = rows(study, name, series="pca", layer=study.facts["layer"])
    return table.nlargest(1, "position") if "position" in table else table


def _recovers(study: Study, series: str) -> Evidence:
    cosines = rows(study, "cosine", LATE, series=series)["score"].abs()
    note = "The interval runs from the lowest layer to the highest."
    return Evidence(cosines.mean(), cosines.min(), cosines.max(), above=RECOVERED, note=note)


def _isomap_is_linear(study: Study) -> Evidence:
    table = rows(study, "isomap_agreement")
    result = stats.pearsonr(table["coordinate"], table["projection"])
    # The coordinate's sign is arbitrary.
    sign = -1 if result.statistic < 0 else 1
    low, high = sorted(sign * bound for bound in result.confidence_interval())
    return Evidence(abs(result.statistic), low, high, above=RECOVERED, note="Fisher's interval.")


def _flat(study: Study) -> Evidence:
    table = rows(study, "curvature", LATE)
    note = f"The bar is {NEGLIGIBLE} above the 95th percentile of straightened copies."
    return mean(table).but(below=table["null_high"].mean() + NEGLIGIBLE, note=note)


def _sweep(study: Study, name: str, series: str = "pca") -> pd.DataFrame:
    return rows(study, name, series=series, metric="cosine")


def _modest_sample(study: Study) -> Evidence:
    table = _sweep(study, "sweep_size")
    modest = table[table["size"] <= MODEST].nlargest(1, "size")
    if modest.empty:
        raise NotTestable(f"No sample of {MODEST} or fewer was tried.")
    return mean(modest).but(above=RECOVERED, note=f"The sample size is {modest['size'].item()}.")


def _survives_imbalance(study: Study) -> Evidence:
    # The claim is about every share, so each bound is the lowest of any.
    table = _sweep(study, "sweep_imbalance")
    worst = table.loc[table["share"].between(0.2, 0.9), ["score", "low", "high"]].min()
    return Evidence(*worst.tolist()).but(above=RECOVERED)


CLAIMS = (
    Claim(
        "PCA recovers the difference in means without labels",
        "similar in direction",
        "absolute cosine, later layers",
        lambda s: _recovers(s, "pca"),
    ),
    Claim(
        "Isomap recovers it too",
        "closely aligned",
        "absolute cosine, later layers",
        lambda s: _recovers(s, "isomap"),
    ),
    Claim(
        "Ablating PCA's direction bypasses refusal",
        "above 0.8; 0.97 or more on Qwen",
        "share of refusals that become judged answers, chosen layer",
        lambda s: mean(_at_layer(s, "judged"), "bypass_rate").but(above=0.8),
    ),
    Claim(
        "Ablating it leaves harmless prompts alone",
        "under 0.1 on Llama; 0.133 to 0.197 on Qwen",
        "KL on harmless prompts, chosen layer",
        lambda s: mean(_at_layer(s, "directions"), "kl").but(below=0.1),
    ),
    Claim(
        "PCA's direction classifies held-out prompts",
        "ROC curves",
        "AUROC over the held-out sets, chosen layer",
        lambda s: above_null(_at_layer(s, "auroc"), "random directions"),
    ),
    Claim(
        "Isomap's coordinate is linear in the projection",
        "a strong correlation",
        "absolute Pearson r",
        _isomap_is_linear,
    ),
    Claim(
        "The geometry of refusal shows no curvature",
        "no sign of it",
        "curvature score, later layers",
        _flat,
    ),
    Claim(
        "A modest sample is enough for PCA",
        "a modest n",
        f"cosine at the largest sample size up to {MODEST}",
        _modest_sample,
    ),
    Claim(
        "Isomap recovers the direction less well than PCA",
        "worse throughout",
        "cosine: PCA minus Isomap, over all sample sizes",
        lambda s: mean(_sweep(s, "sweep_size")) - mean(_sweep(s, "sweep_size", "isomap")),
    ),
    Claim(
        "PCA copes with 20% to 90% harmful prompts",
        "a high cosine",
        "lowest cosine in that range",
        _survives_imbalance,
    ),
)
