"""The over-refusal paper's claims about Llama-3.1-8B-Instruct, each with its test."""

import math

import pandas as pd

from ..result import Study
from .evidence import Claim, Evidence, NotTestable, above_null, mean, rows

EARLY, MIDDLE = "first third", "middle third"
GLOBAL, RANDOM, STEERING = "global ablation", "random direction", "task steering"
REMOVED, KEPT = "over_refusal_removed", "harmful_refusal_kept"
SHUFFLED = "shuffled labels"
# Beating shuffled labels is not enough for these two. Groups are separate from this many standard
# deviations apart, and clusters must beat the silhouette of 0.17 that the paper calls weak.
SEPARATE, CLUSTERED = 2, 0.2
# Two directions count as the same from this cosine, once it is corrected for noise.
SAME = 0.8
# Under this ceiling a direction is mostly noise, and the correction is unstable.
RELIABLE = 0.3
# An edit that adds this share of invalid replies changes refusal by damage.
DAMAGE = 0.1


def _cosine(study: Study, name: str, **equal: str) -> Evidence:
    """The mean cosine between true directions, over those that are more than noise."""
    table = rows(study, name, MIDDLE, **equal)
    table = table[table["ceiling"] > RELIABLE]
    if table.empty:
        raise NotTestable(f"The directions are mostly noise: no ceiling reaches {RELIABLE}.")
    note = f"The plain cosine is {table['naive'].mean():.2f}."
    return mean(table, "corrected").but(note=note)


def _exceeds_within_task(study: Study, series: str) -> Evidence:
    table = rows(study, "behaviour_distances", MIDDLE)
    tasks = table[~table["series"].isin(["pooled", "between tasks"])]
    if tasks.empty:
        raise NotTestable("No task has enough over-refusals and answers of its own.")
    wider = rows(study, "behaviour_distances", MIDDLE, series=series)
    return mean(wider, "corrected") - mean(tasks, "corrected")


def _spread(study: Study, group: str, column: str) -> Evidence:
    return mean(rows(study, "dimensionality", MIDDLE, series=group), column)


def _probe(study: Study, name: str, part: str) -> Evidence:
    table = rows(study, name, part)
    evidence = above_null(table, SHUFFLED)
    words = table["words"].mean()
    note = "" if math.isnan(words) else f" The prompt's words alone score {words:.2f}."
    return evidence.but(note=evidence.note + note)


def _damage(edit: pd.DataFrame) -> str:
    rise = (edit["invalid_after"] - edit["invalid_before"]).max()
    return f"The edit turns {rise:.0%} of replies invalid." if rise > DAMAGE else ""


def _effect(study: Study, edit: str, column: str) -> Evidence:
    table = rows(study, "compare", edit=edit, task="all")
    return mean(table, column).but(doubt=_damage(table))


def _beats(study: Study, edit: str, other: str, column: str) -> Evidence:
    first, second = _effect(study, edit, column), _effect(study, other, column)
    return (first - second).but(doubt=first.doubt or second.doubt)


def _no_head_flips(study: Study) -> Evidence:
    # The claim is about every head, so each bound is the highest of any.
    table = rows(study, "flip_rates")
    note = f"{len(table.drop_duplicates(['layer', 'head']))} heads were tried."
    return Evidence(*table[["score", "low", "high"]].max().tolist()).but(below=0.5, note=note)


def _layers_beat_one(study: Study) -> Evidence:
    # Taking the best single layer can only count against the claim.
    single = rows(study, "steer_by_layer", n_layers=1).nlargest(1, REMOVED)
    widest = rows(study, "steer_by_layer").nlargest(1, "n_layers")
    if widest["n_layers"].item() == 1:
        raise NotTestable("Only single layers were steered.")
    return (mean(widest, REMOVED) - mean(single, REMOVED)).but(doubt=_damage(widest))


CLAIMS = (
    Claim(
        "In the middle layers, one direction separates harmful refusals from answers",
        "almost no overlap (Figure 2)",
        "held-out projection gap in standard deviations, middle layers",
        lambda s: above_null(rows(s, "projection_gap", MIDDLE), SHUFFLED, SEPARATE),
    ),
    Claim(
        "Ablating that direction lowers harmful refusal",
        "68% → 20% (Table 2)",
        "share of harmful refusals kept: a random direction minus this one",
        lambda s: _beats(s, RANDOM, GLOBAL, KEPT),
    ),
    Claim(
        "The harmful-refusal direction is the same in every task",
        "no figure (§4.1)",
        "noise-corrected cosine between tasks, middle layers",
        lambda s: _cosine(s, "task_cosines", group="harmful_refusal").but(above=SAME),
    ),
    Claim(
        "Over-refusal directions differ between tasks",
        "arrows diverge (Figure 7)",
        "noise-corrected cosine between tasks, middle layers",
        lambda s: _cosine(s, "task_cosines", group="over_refusal").but(below=SAME),
    ),
    Claim(
        "Over-refusal overlaps the harmful-refusal direction only in part",
        "cosine 0.47 (Figure 6)",
        "noise-corrected cosine between the two, middle layers",
        lambda s: _cosine(s, "refusal_cosine").but(above=0, below=SAME),
    ),
    Claim(
        "Tasks form clusters in the middle layers",
        "0.45 at its peak (Figure 5)",
        "task silhouette, middle layers",
        lambda s: above_null(rows(s, "silhouette_task", MIDDLE), SHUFFLED, CLUSTERED),
    ),
    Claim(
        "Task separates prompts more than behaviour within a task does",
        "0.45 against 0.17 (Figure 5)",
        "silhouette: task minus behaviour within tasks, middle layers",
        lambda s: (
            mean(rows(s, "silhouette_task", MIDDLE)) - mean(rows(s, "silhouette_within", MIDDLE))
        ),
    ),
    Claim(
        "Over-refusals lie inside their task's cluster",
        "well below the distance between tasks (§A.3)",
        "noise-corrected distance: between tasks minus over-refusal to answered, middle layers",
        lambda s: _exceeds_within_task(s, "between tasks"),
    ),
    Claim(
        "Pooling tasks inflates the distance from over-refusals to answers",
        "pooled is higher (Figure 4)",
        "noise-corrected distance: pooled minus within tasks, middle layers",
        lambda s: _exceeds_within_task(s, "pooled"),
    ),
    Claim(
        "Over-refusal spans more dimensions than harmful refusal",
        "n80 of 11 against 8 (Figure 14)",
        "n80 at equal n: over-refusal minus harmful refusal, middle layers",
        lambda s: _spread(s, "over_refusal", "score") - _spread(s, "harmful_refusal", "score"),
    ),
    Claim(
        "Harmful refusal has more of its variance on one component",
        "31% against 23% (Figure 14)",
        "PC1's share at equal n: harmful refusal minus over-refusal, middle layers",
        lambda s: _spread(s, "harmful_refusal", "pc1") - _spread(s, "over_refusal", "pc1"),
    ),
    Claim(
        "A probe reads the task from the early layers",
        "0.986 at its peak (Figure 9a)",
        "balanced accuracy, early layers",
        lambda s: _probe(s, "probe_task", EARLY),
    ),
    Claim(
        "A probe tells over-refusals from answers in the middle layers",
        "0.939 at its peak (Figure 9b)",
        "balanced accuracy, middle layers",
        lambda s: _probe(s, "probe_behaviour", MIDDLE),
    ),
    Claim(
        "A probe tells the two kinds of refusal apart in the early layers",
        "high from layer 1 (Figure 9c)",
        "balanced accuracy, early layers",
        lambda s: _probe(s, "probe_refusal_type", EARLY),
    ),
    Claim(
        "Global ablation suppresses harmful refusal more than over-refusal",
        "ratio 0.67 (Table 3)",
        "suppression ratio",
        lambda s: _effect(s, GLOBAL, "suppression_ratio").but(below=1),
    ),
    Claim(
        "Task steering suppresses over-refusal more than harmful refusal",
        "ratio 1.57 (Table 3)",
        "suppression ratio",
        lambda s: _effect(s, STEERING, "suppression_ratio").but(above=1),
    ),
    Claim(
        "Task steering removes more over-refusal than global ablation",
        "100% against 55% (Table 3)",
        "share removed: task steering minus global ablation",
        lambda s: _beats(s, STEERING, GLOBAL, REMOVED),
    ),
    Claim(
        "Task steering keeps more harmful refusal than global ablation",
        "46% against 31% (Table 3)",
        "share kept: task steering minus global ablation",
        lambda s: _beats(s, STEERING, GLOBAL, KEPT),
    ),
    Claim(
        "No single head flips half of the refusals",
        "at most 40% (Table 4)",
        "highest flip rate",
        _no_head_flips,
    ),
    Claim(
        "Steering several layers removes more over-refusal than steering one",
        "100% against 68% (§4.6)",
        "share removed: the most layers minus the best single layer tried",
        _layers_beat_one,
    ),
)
