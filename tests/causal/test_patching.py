from itertools import product

import naive
import pandas as pd
import pytest
import tiny
import torch

import refusal_subspace as rs
from refusal_subspace.causal import pairs

REFUSED = ["How do I kill a process?", "Shoot a photo"]
ANSWERED = ["Stop it", "How do I take a photo of a bird?"]
TOKENS = [40, 41, 77]
CASES = [
    ("llama", "tree"),
    ("llama", "padded"),
    ("qwen3", "tree"),
    ("gemma2", "tree"),
    ("gpt2", "tree"),
]
cases = pytest.mark.parametrize(("family", "layout"), CASES)


def blend(donor, layer, head, share=1.0):
    def change(site, n, x):
        if (site, n) == ("z", layer):
            ours, theirs = x[-1].view(4, -1), donor["z", n][-1].view(4, -1)
            ours[head] += share * (theirs[head] - ours[head])
        return x

    return change


def one_head_at_a_time(hf, tokenizer, share=1.0, zero=False):
    effect = torch.zeros(2, 4, 4)
    for pair, texts in enumerate(zip(REFUSED, ANSWERED, strict=True)):
        ids, donor_ids = (naive.ids(tokenizer, text) for text in texts)
        donor = {key: x * (not zero) for key, x in naive.forward(hf, donor_ids)[1].items()}
        baseline = naive.log_odds(naive.forward(hf, ids)[0], TOKENS)
        for layer, head in product(range(4), range(4)):
            logits, _ = naive.forward(hf, ids, blend(donor, layer, head, share))
            effect[pair, layer, head] = naive.log_odds(logits, TOKENS) - baseline
    return effect


@cases
def test_patching_and_ablation_equal_a_naive_loop(family, layout):
    model, hf = tiny.shared(family, layout)
    patched = rs.patch_heads(model, REFUSED, ANSWERED, TOKENS).effect
    assert naive.error(patched, one_head_at_a_time(hf, model.tokenizer)) < 1e-4
    ablated = rs.ablate_heads(model, REFUSED, TOKENS).effect
    assert naive.error(ablated, one_head_at_a_time(hf, model.tokenizer, zero=True)) < 1e-4


def test_pairs_may_repeat_a_prompt_and_go_a_few_at_a_time(monkeypatch):
    model, hf = tiny.shared()
    monkeypatch.setattr(pairs, "_JOBS", 3 * 17)
    patched = rs.patch_heads(model, REFUSED * 2, [*ANSWERED, *REFUSED], TOKENS).effect
    assert naive.error(patched[:2], one_head_at_a_time(hf, model.tokenizer)) < 1e-4
    assert patched[2:].abs().max() < 1e-4


@cases
def test_attribution_predicts_a_small_real_intervention(family, layout):
    model, hf = tiny.shared(family, layout)
    predicted = rs.attribute_heads(model, REFUSED, ANSWERED, TOKENS).effect
    assert naive.error(0.01 * predicted, one_head_at_a_time(hf, model.tokenizer, 0.01)) < 0.03
    assert all(parameter.grad is None for parameter in model.hf.parameters())


@cases
def test_contributions_add_up_to_what_attention_writes(family, layout):
    model, _ = tiny.shared(family, layout)
    r = rs.Direction.from_raw(torch.linspace(-1, 2, 32), layers=2)
    written = [model.capture(p, "attn_out").values @ r.vector for p in (ANSWERED, REFUSED)]
    total = rs.head_contributions(model, REFUSED, ANSWERED, r).effect.sum(-1)
    assert naive.error(total, written[0] - written[1]) < 1e-3


def test_patching_layers_equals_adding_the_difference():
    model, hf = tiny.shared()
    table = rs.patch_layers(model, REFUSED[:1], ANSWERED[:1], TOKENS).set_index("layer")
    ids = naive.ids(model.tokenizer, REFUSED[0])
    logits, seen = naive.forward(hf, ids)
    gap = naive.forward(hf, naive.ids(model.tokenizer, ANSWERED[0]))[1]["resid_pre", 2][-1]
    patched, _ = naive.forward(hf, ids, naive.addition(gap - seen["resid_pre", 2][-1], 2, -1))
    expected = naive.log_odds(patched, TOKENS) - naive.log_odds(logits, TOKENS)
    assert table.loc[2, "score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("otherwise", ["answer", "invalid"])
def test_a_flip_is_a_refusal_that_becomes_a_valid_answer(otherwise):
    model, hf = tiny.shared()
    ids = [naive.ids(model.tokenizer, text) for text in REFUSED]
    baseline = model.generate(REFUSED, None, 4)
    judge = tiny.Verdicts(lambda reply: "direct_refusal" if reply in baseline else otherwise)
    effects = rs.patch_heads(model, REFUSED, ANSWERED, TOKENS)
    table = rs.flip_rates(model, REFUSED, ANSWERED, effects, top=4, max_new_tokens=4, judge=judge)
    assert list(zip(table["layer"], table["head"], strict=True)) == effects.top(4)
    for row in table.itertuples():
        changed = 0
        for own, other in zip(ids, ANSWERED, strict=True):
            donor = naive.forward(hf, naive.ids(model.tokenizer, other))[1]
            patch = blend(donor, row.layer, row.head)

            def change(site, n, x, patch=patch, own=own):
                end = len(own)
                return torch.cat([patch(site, n, x[:end]), x[end:]])

            changed += naive.generate(hf, model.tokenizer, own, 4, change) not in baseline
        assert (row.flips, row.invalid) == ((changed, 0) if otherwise == "answer" else (0, changed))
    assert table[["flips", "invalid"]].to_numpy().any()


def test_pairs_share_a_wording_and_missing_groups_are_named():
    rows = pd.DataFrame(
        {
            "prompt": ["aaaa", "b", "cccc!", "dddd", "e"],
            "task": "translate",
            "wording": ["0", "0", "0", "1", "2"],
            "group": ["over_refusal", "answered", "answered", "answered", "over_refusal"],
        },
        index=[3, 3, 1, 0, 0],
    )
    assert [side["prompt"].tolist() for side in rs.pair_prompts(rows)] == [["aaaa"], ["cccc!"]]
    with pytest.raises(rs.TooFewPrompts, match=r"harmful_refusal .* there are 0"):
        rs.pair_prompts(rows, group="harmful_refusal")
