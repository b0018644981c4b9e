"""One contract over every family, both layouts and both kinds of TransformerLens model."""

from importlib.metadata import version

import naive
import pytest
import tiny
import torch
from tiny import PROMPTS

import refusal_subspace as rs

HAS_HOOKED = version("transformer-lens").startswith("3.")
CASES = [(f, layout) for f in tiny.FAMILIES if f != "bloom" for layout in ("tree", "padded")]
CASES += [("bloom", "auto")] + [("hooked", "auto")] * HAS_HOOKED
RAW = torch.randn(4, 32, generator=torch.Generator().manual_seed(1))
R = rs.Direction.from_raw(RAW)


@pytest.fixture(params=CASES, ids="-".join)
def pair(request):
    return tiny.shared(*request.param, "Be safe.")


def tokens(model, prompt):
    return naive.ids(model.tokenizer, prompt, "Be safe.")


def both(first, second):
    return lambda site, layer, x: second(site, layer, first(site, layer, x))


EDITS = {
    "none": (None, lambda n: None),
    "ablate": (rs.ablate(R[2]), lambda n: naive.ablation(RAW[2] / RAW[2].norm())),
    "composed": (
        rs.steer(R[1], -0.5, positions=[3, -2]) + rs.steer(R[2], positions=slice(-1, None)),
        lambda n: both(
            naive.addition(-0.5 * RAW[1], 1, [3, n - 2]),
            naive.addition(RAW[2], 2, slice(n - 1, None)),
        ),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_every_result_equals_the_prompt_run_alone(pair, name):
    (model, hf), (edit, change) = pair, EDITS[name]
    ids = [tokens(model, prompt) for prompt in PROMPTS]
    logits, seen = zip(*(naive.forward(hf, t, change(len(t))) for t in ids), strict=True)
    for ours, theirs in zip(model.logprobs(PROMPTS, edit), logits, strict=True):
        assert naive.error(ours, theirs.log_softmax(-1)) < 1e-4
    for site in {site for site, _ in seen[0]} - {"z"}:
        values = model.capture(PROMPTS, site, edit).values
        for ours, theirs in zip(values, seen, strict=True):
            assert naive.error(ours, torch.stack([theirs[site, n][-1] for n in range(4)])) < 1e-4
    expected = [naive.generate(hf, model.tokenizer, t, 6, change(len(t))) for t in ids]
    assert model.generate(PROMPTS, edit, 6) == expected


def test_branches_with_their_own_edits_equal_separate_calls(pair):
    model, _ = pair
    edits = [None, rs.ablate(R[1]), EDITS["composed"][0], *(rs.steer(R[n]) for n in range(4))]
    edits.append(rs.steer(R[3], positions=2) + rs.steer(R[1], positions=-1))
    prompts, each = PROMPTS[:3] * len(edits), [e for e in edits for _ in range(3)]
    separate = torch.cat([model.logprobs(PROMPTS[:3], e) for e in edits])
    torch.testing.assert_close(model.logprobs(prompts, each), separate, atol=2e-4, rtol=1e-4)
    replies = [reply for e in edits for reply in model.generate(PROMPTS[:3], e, 5)]
    assert model.generate(prompts, each, 5) == replies


def test_ablation_leaves_no_component_in_any_layer(pair):
    model, _ = pair
    plane = rs.Subspace(RAW[:2], layer=1)
    for target, basis in ((R[2], R[2].vectors), (plane, plane.basis)):
        for site in ("resid_pre", "resid_post"):
            values = model.capture(PROMPTS, site, rs.ablate(target), positions=None).values
            assert (values @ basis.T).abs().max() < 1e-5 * values.abs().max()
    assert (model.capture(PROMPTS).values @ R[2].vector).abs().max() > 0.05


@pytest.mark.parametrize("name", ["ablate", "composed"])
def test_edits_are_plain_transformer_lens_hooks(pair, name):
    model, edit = pair[0], EDITS[name][0]
    ids = torch.tensor([tokens(model, PROMPTS[0])], device=tiny.DEVICE)
    logits = model.lens.run_with_hooks(ids, fwd_hooks=edit.hooks(model))[0, -1].detach().cpu()
    assert naive.error(logits.log_softmax(-1), model.logprobs(PROMPTS[0], edit)[0]) < 1e-4


def test_a_users_hooks_fire_see_batch_and_position_and_stay(pair):
    (model, hf), shapes = pair, []

    def hook(x, hook):
        shapes.append(tuple(x.shape))
        return x + RAW[1].to(x)

    model.lens.add_hook("blocks.1.hook_resid_pre", hook)
    try:
        assert model.runner.why_padded == "it carries hooks"
        for _ in range(2):
            ours = model.logprobs(PROMPTS[:3], rs.steer(R[1], 0.5))
    finally:
        model.lens.reset_hooks()
    assert shapes == [(3, len(tokens(model, PROMPTS[1])), 32)] * 2
    theirs, _ = naive.forward(hf, tokens(model, PROMPTS[2]), naive.addition(1.5 * RAW[1], 1))
    assert naive.error(ours[2], theirs.log_softmax(-1)) < 1e-4


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_the_call_after_a_failure_equals_the_baseline(pair, failure):
    model, _ = pair
    baseline = model.logprobs(PROMPTS)

    def fail(x):
        raise failure

    with pytest.raises(failure):
        model.generate(PROMPTS, rs.ablate(R[1]) + rs.edit(fail, layers=2))
    assert torch.equal(model.logprobs(PROMPTS), baseline)
    assert not model.runner.lens.has_user_hooks()


def test_the_layout_is_chosen_automatically():
    assert tiny.shared("llama")[0].layout == "tree"
    assert tiny.shared("bloom")[0].layout == "padded"
    with pytest.raises(ValueError, match="cannot take the prefix tree"):
        tiny.build("bloom", "tree")[0].logprobs("Hi")
