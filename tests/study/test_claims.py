import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from study import planted_study as planted

from refusal_subspace.study.report import claims, side_by_side
from refusal_subspace.study.report.evidence import Evidence
from refusal_subspace.study.result import Study
from refusal_subspace.study.sections import geometry_sections


def find(study, start):
    table = claims(study)
    (row,) = table[table.claim.str.startswith(start)].itertuples()
    return row


def only(n_layers=4, kind="over_refusal", **tables):
    return Study(kind, {"n_layers": n_layers, "layer": 2}, tables, {})


def test_planted_structure_gives_the_planted_verdicts():
    study = planted.over_refusal_study()
    verdicts = claims(study).set_index("claim").verdict
    assert not study.untested
    # The tasks' mistakes point different ways, so pooling them shortens their mean.
    pooling = "Pooling tasks inflates the distance from over-refusals to answers"
    assert verdicts.pop(pooling) == "contradicted"
    assert verdicts[verdicts != "supported"].to_dict() == {}


def test_noise_supports_nothing():
    table = claims(planted.geometry_study(planted.activations(signal=0)))
    assert "supported" not in set(table.verdict)
    assert table.score.notna().sum() >= 10


def test_a_planted_line_is_recovered_and_noise_is_not():
    line, noise = (claims(planted.recovery_study(signal)) for signal in (1.0, 0.0))
    assert line.claim[line.verdict != "supported"].tolist() == [
        "Isomap recovers the direction less well than PCA"
    ]
    # Noise does no harm and has no curvature, but it is no direction.
    assert set(noise.claim[noise.verdict == "supported"]) <= {
        "Ablating it leaves harmless prompts alone",
        "The geometry of refusal shows no curvature",
    }


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [
        (0.3, 0.4, "supported"),
        (0.1, 0.4, "inconclusive"),
        (0.2, 0.4, "inconclusive"),
        (0.0, 0.1, "contradicted"),
        (math.nan, math.nan, "inconclusive"),
    ],
)
def test_the_verdict_comes_from_the_interval_and_not_the_estimate(low, high, verdict):
    table = pd.DataFrame({"layer": [2], "score": 0.35, "low": low, "high": high, "null_high": 0})
    assert find(only(silhouette_task=table), "Tasks form").verdict == verdict


def test_a_missing_null_supports_nothing():
    table = pd.DataFrame({"layer": [2], "score": 0.5, "low": 0.4, "high": 0.6, "null_high": np.nan})
    assert find(only(silhouette_task=table), "Tasks form").verdict == "inconclusive"


def test_one_lucky_layer_supports_nothing():
    score = np.where(np.arange(24) == 12, 0.6, 0.0)
    table = pd.DataFrame({"layer": range(24), "score": score, "null_high": 0.01})
    table = table.assign(low=score - 0.05, high=score + 0.05)
    row = find(only(24, silhouette_task=table), "Tasks form")
    assert (row.verdict, row.score) == ("contradicted", pytest.approx(0.6 / 8))


@given(*[st.lists(st.floats(-9, 9), min_size=3, max_size=3).map(sorted)] * 2)
def test_a_difference_is_supported_only_if_the_intervals_are_apart(first, second):
    a, b = (Evidence(score, low, high) for low, score, high in (first, second))
    verdict, _ = (a - b).judge()
    assert (verdict == "supported") == (a.low > b.high)
    assert (verdict == "contradicted") == (a.high < b.low)


def test_an_edit_that_breaks_replies_earns_no_support():
    study = only(compare=planted.comparison(global_ablation=(0.5, 0.25, 0.4)))
    row = find(study, "Ablating that direction")
    assert row.verdict == "inconclusive"
    assert "40% of replies invalid" in row.why


@pytest.mark.parametrize(
    ("effect", "verdict"),
    [((0.9, 1), "supported"), ((0.1, 0.5), "contradicted"), ((0, 1), "not testable")],
)
def test_infinite_and_undefined_suppression_ratios(effect, verdict):
    study = only(compare=planted.comparison(task_steering=effect))
    assert find(study, "Task steering suppresses").verdict == verdict


def test_one_necessary_head_contradicts_the_claim_about_all():
    flips = planted.over_refusal_study().tables["flip_rates"].copy()
    flips.loc[3, ["score", "low", "high"]] = 0.9, 0.7, 0.97
    assert find(only(flip_rates=flips), "No single head").verdict == "contradicted"


def test_a_missing_table_passes_on_its_reason():
    study = replace(only(), untested={"flip_rates": "There are 0 pairs."})
    assert set(claims(study).verdict) == {"not testable"}
    assert find(study, "No single head").why == "There are 0 pairs."


def test_over_refusal_is_studied_in_benign_tasks_unless_there_are_no_others():
    acts = planted.activations(over_refusing=planted.TASKS)

    def tasks(acts):
        table = geometry_sections(acts, 2)["behaviour_distances"]()
        return set(table.series) - {"pooled", "between tasks"}

    assert tasks(acts) == {"sentiment", "translate"}
    assert tasks(acts.where(task="direct")) == {"direct"}


def test_side_by_side_stacks_each_studys_claims():
    full = planted.over_refusal_study()
    table = side_by_side({"full": full, "empty": only()})
    pd.testing.assert_frame_equal(table[table.study == "full"].drop(columns="study"), claims(full))
    assert set(table[table.study == "empty"].verdict) == {"not testable"}
    with pytest.raises(ValueError, match="Name each study"):
        side_by_side([full])
