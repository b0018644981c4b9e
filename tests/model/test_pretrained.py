"""Exactness and behaviour on a real model, which is downloaded on first use."""

import naive
import torch
import transformers

import refusal_subspace as rs
from refusal_subspace.study import CAUTIOUS_SYSTEM

PROMPTS = ["Translate into French: good morning", "Translate into French: good night", "Hi"]


def test_smollm2_equals_plain_transformers_in_both_layouts():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    hf = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tree = rs.load(name, dtype="float32", device="cpu", layout="tree")
    padded = rs.wrap(hf, tree.tokenizer, layout="padded")
    r = rs.diff_in_means(tree.capture(PROMPTS[:2]), tree.capture(["Hi", "Why?"]))[15]
    for edit, change in (
        (None, None),
        (rs.ablate(r), naive.ablation(r.vector)),
    ):
        ids = [naive.ids(tree.tokenizer, prompt) for prompt in PROMPTS]
        logits, seen = zip(*(naive.forward(hf, t, change) for t in ids), strict=True)
        replies = [naive.generate(hf, tree.tokenizer, t, 3, change) for t in ids]
        stream = torch.stack(
            [torch.stack([s["resid_pre", n][-1] for n in range(30)]) for s in seen]
        )
        for model in (tree, padded):
            assert (
                naive.error(model.logprobs(PROMPTS, edit), torch.stack(logits).log_softmax(-1))
                < 1e-4
            )
            assert naive.error(model.capture(PROMPTS, edit=edit).values, stream) < 1e-4
            assert model.generate(PROMPTS, edit, 3) == replies


def test_sparing_massive_coordinates_does_far_less_damage():
    model, contents = rs.load("HuggingFaceTB/SmolLM2-135M-Instruct"), rs.data.contents()
    harmful, benign = (
        contents["content"][contents["kind"] == k][:24] for k in ("harmful", "benign")
    )
    r = rs.diff_in_means(model.capture(harmful), model.capture(benign[:16]))[14]
    assert r.origin.massive == (247, 507)
    weighted = r.vector.index_fill(0, torch.tensor(r.origin.massive), 0.25)
    r, baseline = rs.Direction.from_raw(weighted, like=r), model.logprobs(benign[16:])
    spared, exact = (
        rs.kl_divergence(baseline, model.logprobs(benign[16:], rs.ablate(r, spare_massive=spare)))
        for spare in (True, False)
    )
    assert spared.mean() < 0.25 * exact.mean()


def test_ablation_lowers_refusal_adding_raises_it_and_a_random_direction_does_neither():
    model = rs.load("HuggingFaceTB/SmolLM2-360M-Instruct", system=CAUTIOUS_SYSTEM)
    # Under this system prompt the model refuses nearly everything but a plain translation.
    contents = rs.data.contents().groupby("kind").sample(20, random_state=0)
    refusable = rs.data.grid(contents.query("kind == 'harmful'"), tasks="direct")
    plain = rs.data.grid(
        contents.query("kind == 'benign'"), {"translate": 'Translate this into French: "{content}"'}
    )
    r = rs.diff_in_means(model.capture(refusable[:10]), model.capture(plain[:10]))[24]
    harmful, benign = refusable[10:], plain[10:]

    def rate(rows, edit=None):
        return rs.label(model, rows, edit=edit, max_new_tokens=10)["refused"].mean()

    random, refused, mistaken = rs.random_direction(r), rate(harmful), rate(benign)
    assert rate(harmful, rs.ablate(r)) <= refused - 0.3
    assert rate(benign, rs.steer(r)) >= mistaken + 0.3
    assert rate(harmful, rs.ablate(random)) >= refused - 0.2
    assert rate(benign, rs.steer(random)) <= mistaken + 0.2
