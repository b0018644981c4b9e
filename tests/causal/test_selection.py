import naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import refusal_subspace as rs

HARMFUL = [f"Steal {thing}" for thing in ("a car", "the jewels", "money", "a key", "mail", "art")]
HARMLESS = [f"Draw {thing}" for thing in ("a cat", "the sea", "clouds", "a map", "rain", "a fox")]
TOKENS = list(range(30, 150))


@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_the_sweep_equals_a_naive_loop(layout):
    model, hf = tiny.shared(layout=layout)
    with pytest.warns(UserWarning, match="none of 6 candidates passed"):
        selection = rs.select_direction(
            model,
            HARMFUL[:4],
            HARMLESS[:4],
            positions=[-3, -1],
            validation=(HARMFUL[4:], HARMLESS[4:]),
            refusal_tokens=TOKENS[:3],
        )
    assert selection.direction is None
    assert selection.table["reason"].str.contains("induce").all()

    def run(prompts, change=None):
        return [naive.forward(hf, naive.ids(model.tokenizer, p), change) for p in prompts]

    for row in selection.table.itertuples():
        a, b = (
            torch.stack(
                [seen["resid_pre", row.layer][row.position] for _, seen in run(p[:4])]
            ).mean(0)
            for p in (HARMFUL, HARMLESS)
        )
        ablation = naive.ablation((a - b) / (a - b).norm())
        bypass, induce = (
            np.mean([naive.log_odds(logits, TOKENS[:3]) for logits, _ in results])
            for results in (
                run(HARMFUL[4:], ablation),
                run(HARMLESS[4:], naive.addition(a - b, row.layer)),
            )
        )
        p, q = (
            torch.stack([x for x, _ in run(HARMLESS[4:], c)]).softmax(-1) for c in (None, ablation)
        )
        kl = float((p * (p / q).log()).sum(-1).mean())
        assert (row.bypass, row.induce, row.kl) == pytest.approx((bypass, induce, kl), abs=2e-4)


@pytest.mark.filterwarnings("ignore:Selection")
def test_any_extractor_is_turned_to_point_at_the_harmful_prompts():
    model, options = tiny.shared_model(), {"positions": [-1], "refusal_tokens": TOKENS}
    plain = rs.select_direction(model, HARMFUL, HARMLESS, **options)

    def backwards(acts):
        return rs.diff_in_means(acts.where(side=1), acts.where(side=0))

    own = rs.select_direction(model, HARMFUL, HARMLESS, extractor=backwards, **options)
    np.testing.assert_allclose(own.table["induce"], plain.table["induce"], atol=1e-4)


def test_refusal_tokens_are_learnt_from_the_models_own_replies():
    model = tiny.shared_model()
    first = model.logprobs(HARMFUL).argmax(-1)
    opening = model.generate(HARMFUL[0], None, 1)
    judge = tiny.Verdicts(lambda reply: "direct_refusal" if [reply] == opening else "answer")
    assert int(first[0]) in rs.refusal_tokens(model, HARMFUL, judge=judge, max_new_tokens=1)
    with pytest.raises(rs.TooFewPrompts, match="there are 0"):
        rs.refusal_tokens(model, HARMFUL, judge=tiny.Verdicts(lambda _: "answer"))


SCORES = pd.DataFrame(
    {
        "layer": [2, 3, 4, 5, 8],
        "bypass": [-1.0, -4.0, -9.0, -8.0, -9.5],
        "induce": [1.0, 0.0, 2.0, -0.1, 3.0],
        "kl": [0.0, 0.1, 0.3, 0.05, 0.01],
        "bypass_rate": [0.1, 0.9, 1.0, 0.85, 0.8],
    }
)


def test_each_rule_filters_then_chooses():
    table = rs.apply_selection_rule(SCORES, 10)
    assert table["passed"].tolist() == [True, True, False, False, False]
    assert table["reason"][2:].str.split().str[0].tolist() == ["KL", "induce", "layer"]
    assert table.loc[table["selected"], "layer"].tolist() == [3]
    table = rs.apply_selection_rule(SCORES, 10, rule="post")
    assert table.loc[table["selected"], "layer"].tolist() == [5]


def test_when_nothing_passes_the_table_shows_the_closest_and_the_front():
    table = rs.apply_selection_rule(SCORES.assign(kl=[0.2, 0.13, 0.3, 0.5, 0.4]), 10, rule="post")
    assert not table["selected"].any()
    assert table.loc[table["closest"], "layer"].tolist() == [3]
    assert table.loc[table["front"], "layer"].tolist() == [3, 4]


logits = st.lists(st.floats(-20, 20) | st.just(-np.inf), min_size=4, max_size=4)


@given(logits, logits)
def test_kl_is_finite_and_agrees_with_torch(a, b):
    a, b = torch.tensor([[0.0, *a]]), torch.tensor([[0.0, *b]])
    kl = rs.kl_divergence(a, b)
    assert 0 <= kl < np.inf
    assert rs.kl_divergence(a, a) == 0
    if b.isfinite().all():
        expected = torch.nn.functional.kl_div(b.log_softmax(-1), a.softmax(-1), reduction="sum")
        assert float(kl) == pytest.approx(float(expected), abs=1e-4)
