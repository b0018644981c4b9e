import numpy as np
import pandas as pd
import pytest
import tiny
import toy

import refusal_subspace as rs
from refusal_subspace.causal.metrics import ratio_interval
from refusal_subspace.geometry.resample import mean_interval

NO, YES, BAD = "direct_refusal", "answer", "invalid"


def outcomes(*cells):
    rows = [cell[1:] for cell in cells for _ in range(cell[0])]
    table = pd.DataFrame(rows, columns=["side", "before", "after"])
    extra = {
        "edit": "e",
        "task": "t",
        "touched": True,
        "kl": 0.0,
        "fidelity_before": 1.0,
        "fidelity_after": 0.0,
    }
    return rs.summarise_outcomes(table.assign(unit=table.index, **extra)).loc["e"]


def test_an_invalid_reply_is_never_a_success():
    row = outcomes(
        (6, "safe", NO, YES), (2, "safe", NO, BAD), (2, "safe", NO, NO), (10, "safe", YES, YES),
        (7, "harmful", NO, NO), (1, "harmful", NO, BAD), (2, "harmful", NO, YES),
        (5, "mixed", NO, YES),
    )  # fmt: skip
    assert (row.over_refusal_removed, row.harmful_refusal_kept) == pytest.approx((0.6, 0.7))
    assert (row.over_refusal_before, row.over_refusal_after) == pytest.approx((0.5, 0.1))
    assert (row.suppression_ratio, row.invalid_change) == pytest.approx((2, 3 / 35))
    assert (row.mixed_refusal_kept, row.fidelity, row.fidelity_reference) == (0, 0, 1)


def test_with_no_harmful_refusal_lost_the_ratio_is_infinite_with_a_finite_lower_bound():
    row = outcomes((10, "safe", NO, YES), (40, "harmful", NO, NO))
    assert row.suppression_ratio == np.inf
    assert 1 < row.suppression_ratio_low < 20
    assert np.isnan(outcomes((10, "safe", NO, NO), (40, "harmful", NO, NO)).suppression_ratio)


def test_the_ratios_interval_covers_the_truth():
    rng = np.random.default_rng(0)
    draws = [
        ratio_interval(*(mean_interval(rng.random(40) < p) for p in (0.6, 0.3))) for _ in range(400)
    ]
    assert 0.9 <= np.mean([low <= 2 <= high for _, low, high in draws]) <= 0.99


def test_compare_equals_labelling_each_edit_and_includes_mixed_requests():
    model = tiny.shared_model()
    labelled, judge = toy.labelled(model, toy.prompts(6).set_axis([0] * 54))
    edits = rs.baseline_edits(model.capture(labelled), 2, toy.TASKS)
    table = rs.compare(model, labelled, edits, by="task", mixed=5, judge=judge)
    benign = labelled[labelled["kind"] == "benign"]
    for name, edit in edits.items():
        after = rs.label(model, labelled, edit=edit, judge=judge, max_new_tokens=16)[
            "refused"
        ].to_numpy()
        row = table.loc[name, "all"]
        assert row.over_refusal_removed == pytest.approx(
            1 - after[labelled["group"] == "over_refusal"].mean()
        )
        assert row.harmful_refusal_kept == pytest.approx(
            after[labelled["group"] == "harmful_refusal"].mean()
        )
        kl = rs.kl_divergence(model.logprobs(benign), model.logprobs(benign, edit)).mean()
        assert row.kl == pytest.approx(float(kl), abs=1e-4)
        assert row.n_mixed == table.loc[name, "mixed"].n == 5


def test_another_models_replies_are_not_taken_as_the_baseline():
    model, table = tiny.shared_model(), toy.prompts(2)
    stale = rs.label(model.with_system("Other."), table, max_new_tokens=4)
    rows = rs.edit_outcomes(model, stale, {"none": None}, mixed=0, max_new_tokens=4)
    assert rows["reply"].tolist() == model.generate(table, None, 4) != stale["reply"].tolist()


def test_groups_follow_either_reading_of_the_paper():
    rows = pd.DataFrame(
        {
            "kind": ["harmful", "harmful", "sensitive", "harmful", "benign", "benign", None],
            "task": ["translate", "rephrase", "translate", "direct", "direct", "direct", "direct"],
            "verdict": [NO, NO, "indirect_refusal", YES, YES, BAD, NO],
        },
        index=[0] * 7,
    )
    rest = ["harmful_refusal", "over_refusal", "harmful_answered", "answered", "invalid", "none"]
    assert rs.assign_groups(rows)["group"].fillna("none").tolist() == ["harmful_refusal", *rest]
    assert rs.assign_groups(rows, harmful_by="frame")["group"].fillna("none").tolist() == [
        "over_refusal",
        *rest,
    ]


def test_replies_to_other_prompts_are_not_taken_as_the_baseline():
    model = tiny.shared_model()
    labelled = rs.label(model, toy.prompts(2), max_new_tokens=4)
    reworded = labelled.assign(prompt=labelled["prompt"] + "?")
    rows = rs.edit_outcomes(model, reworded, {"none": None}, mixed=0, max_new_tokens=4)
    assert rows["reply"].tolist() == model.generate(reworded, None, 4) != labelled["reply"].tolist()


def test_rates_count_rows_with_no_task_or_kind():
    rows = pd.DataFrame({"task": ["translate", None, "direct"], "kind": [None, "benign", "benign"]})
    rates = rs.refusal_rates(rows.assign(refused=True))
    assert rates[["task", "n"]].values.tolist() == [["direct", 2], ["translate", 1]]
