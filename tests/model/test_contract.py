"""One contract over every family, against plain `transformers` run one prompt at a time."""

import re
from importlib.metadata import version
from pathlib import Path

import naive
import pytest
import tiny
import torch
import toy
from tiny import PROMPTS

import refusal_subspace as rs

pytestmark = pytest.mark.filterwarnings("ignore:This model runs in padded")
HAS_HOOKED = version("transformer-lens").startswith("3.")
#: Each row of the manual's table of families: the name in these tests, and its layout.
MANUAL = (Path(__file__).parents[2] / "docs/families.md").read_text(encoding="utf-8")
ROWS = re.findall(
    r"^\| [^|]+ \| `([\w-]+)` \| (tree|padded) \| ([^|]+) \| ([^|]+) \|", MANUAL, re.M
)
NAMES = [*tiny.FAMILIES, *tiny.VARIANTS]
TREE = [name for name, layout, *_ in ROWS if layout == "tree"]
BRIDGED = ["llama", "qwen3", "gemma2", "phi3", "gpt_neox", "gpt2", "olmo2", "granite", "bloom"]
CASES = [(name, "auto") for name in NAMES + ["hooked"] * HAS_HOOKED]
CASES += [(name, "padded") for name in TREE] + [(name, "bridged") for name in BRIDGED]
RAW = torch.randn(4, 32, generator=torch.Generator().manual_seed(1))
R = rs.Direction.from_raw(RAW)


def built(name, how="auto"):
    layout = "padded" if how == "padded" else "auto"
    return tiny.shared(name, layout, "Be safe.", bridged=how == "bridged")


@pytest.fixture(params=CASES, ids="-".join)
def pair(request):
    return built(*request.param)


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


def test_the_manuals_table_is_what_the_models_show():
    def words(layers):
        return {0: "none", 4: "all"}.get(len(layers), "some")

    shown = []
    for name in NAMES:
        model = built(name)[0]
        heads, neurons = (words(model.layers_with(site)) for site in ("z", "mlp_neurons"))
        shown.append((name, model.layout, heads, neurons))
    assert sorted(ROWS) == sorted(shown)


@pytest.mark.parametrize("name", EDITS)
def test_every_result_equals_the_prompt_run_alone(pair, name):
    (model, hf), (edit, change) = pair, EDITS[name]
    ids = [tokens(model, prompt) for prompt in PROMPTS]
    logits, seen = zip(*(naive.forward(hf, t, change(len(t))) for t in ids), strict=True)
    for ours, theirs in zip(model.logprobs(PROMPTS, edit), logits, strict=True):
        assert naive.error(ours, theirs.log_softmax(-1)) < 1e-4
    for site in {site for site, _ in seen[0]} - {"z", "more"}:
        acts = model.capture(PROMPTS, site, edit)
        assert list(acts.layers) == sorted(n for one, n in seen[0] if one == site)
        for ours, theirs in zip(acts.values, seen, strict=True):
            assert naive.error(ours, torch.stack([theirs[site, n][-1] for n in acts.layers])) < 1e-4
    expected = [naive.generate(hf, model.tokenizer, t, 6, change(len(t))) for t in ids]
    assert model.generate(PROMPTS, edit, 6) == expected


def test_scores_and_replies_activations_equal_one_long_pass(pair):
    (model, hf), (edit, change) = pair, EDITS["composed"]
    texts = ["Le chat", "Rouge", "", "Le chien", "Long", "Le"]
    table = model.score(PROMPTS, texts, edit)
    for prompt, text, row in zip(PROMPTS, texts, table.itertuples(), strict=True):
        ids, reply = tokens(model, prompt), model.tokenizer.encode(text, add_special_tokens=False)
        logits, _ = naive.forward(hf, ids + reply, change(len(ids)), slice(len(ids) - 1, -1))
        expected = logits.log_softmax(-1)[range(len(reply)), reply].sum()
        assert (row.logprob, row.tokens) == (pytest.approx(float(expected), abs=2e-3), len(reply))
    acts = model.capture(PROMPTS[:3], edit=edit, layers=3, positions="reply", max_new_tokens=4)
    for prompt, text in zip(PROMPTS[:3], model.generate(PROMPTS[:3], edit, 4), strict=True):
        ids, mine = tokens(model, prompt), acts.where(prompt=prompt)
        reply = mine.rows["token_id"].tolist()
        assert model.tokenizer.decode(reply, skip_special_tokens=True) == text
        expected = naive.forward(hf, ids + reply, change(len(ids)))[1]["resid_pre", 3][len(ids) :]
        assert not reply or naive.error(mine.layer(3), expected) < 1e-4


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


@pytest.mark.parametrize("name", ["gemma3n_text", "gemma4_text"])
def test_nothing_along_an_ablated_direction_reaches_the_logits(name):
    model, seen = tiny.build(name)[0], []
    model.hf.model.norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].cpu()))
    for edit in (None, rs.ablate(R[2])):
        model.logprobs("Hi", edit)
    plain, ablated = ((x @ R[2].vector).abs().max() / x.abs().max() for x in seen)
    assert ablated < 1e-5 < 0.01 < plain


def test_heads_add_up_to_what_attention_writes_and_can_be_patched(pair):
    (model, hf), refused, answered = pair, PROMPTS[:2], PROMPTS[2:4]
    layers = model.layers_with("z")
    effect = rs.head_contributions(model, refused, answered, R[2]).effect
    assert effect.isfinite().all(-1).all(0).nonzero().flatten().tolist() == layers
    theirs, ours = (
        [naive.forward(hf, tokens(model, prompt)) for prompt in side]
        for side in (answered, refused)
    )
    written = [
        [a[1]["attn_out", n][-1] - b[1]["attn_out", n][-1] for n in layers]
        for a, b in zip(theirs, ours, strict=True)
    ]
    expected = torch.stack([torch.stack(row) for row in written]) @ R[2].vector
    assert naive.error(effect[:, layers].sum(-1), expected) < 1e-3

    def patched(share):
        def change(site, layer, x):
            if (site, layer) == ("z", 1):
                x[-1].view(4, -1)[2].lerp_(theirs[0][1]["z", 1][-1].view(4, -1)[2], share)
            return x

        logits = naive.forward(hf, tokens(model, refused[0]), change)[0]
        return naive.log_odds(logits, [40]) - naive.log_odds(ours[0][0], [40])

    effect = rs.patch_heads(model, refused, answered, 40).effect
    assert float(effect[0, 1, 2]) == pytest.approx(patched(1), abs=1e-3)
    slope = float(rs.attribute_heads(model, refused, answered, 40).effect[0, 1, 2])
    assert slope == pytest.approx((patched(0.01) - patched(-0.01)) / 0.02, rel=0.02, abs=1e-3)


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_an_applied_edit_gives_the_same_replies_in_plain_generate(name, cache):
    model, edit = built(name)[0], EDITS["composed"][0] + rs.ablate(R[3], layers=[2, 3])
    batch = tiny.left_padded(model, PROMPTS[:3])
    with edit.applied(model.hf):
        replies = tiny.plain_replies(model, model.hf, batch, 5, use_cache=cache)
    assert replies == model.generate(PROMPTS[:3], edit, 5) != model.generate(PROMPTS[:3], None, 5)


@pytest.mark.parametrize("name", NAMES)
def test_a_whole_study(name, tmp_path):
    model, table = built(name)[0].with_system(None), toy.prompts(30).query("task != 'direct'")
    judge = toy.Habit(model, table, table["kind"] != "benign", 3)
    out = tmp_path if name in ("lfm2", *tiny.VARIANTS) else None  # A report takes seconds to draw.
    study = rs.run_study(model, None, table, out, judge=judge, max_new_tokens=3, pairs=1)
    assert {"silhouette_task", "steering", "compare", "heads", "flip_rates", "patch_layers"} <= set(
        study.tables
    )
    assert study.tables["heads"]["score"].notna().all()
    assert not out or (out / "report.html").exists()


@pytest.mark.parametrize("name", ["ablate", "composed"])
@pytest.mark.parametrize("family", [*BRIDGED, "lfm2", "lora"] + ["hooked"] * HAS_HOOKED)
def test_edits_are_plain_transformer_lens_hooks(family, name):
    model, edit = tiny.build(family)[0], EDITS[name][0]
    expected = model.logprobs(PROMPTS[0], edit)[0]
    ids = torch.tensor(model.encode(PROMPTS[0])[0], device=tiny.DEVICE)[None]
    logits = model.lens.run_with_hooks(ids, fwd_hooks=edit.hooks(model))[0, -1].detach().cpu()
    assert naive.error(logits.log_softmax(-1), expected) < 1e-4


@pytest.mark.parametrize("family", BRIDGED + ["hooked"] * HAS_HOOKED)
def test_a_users_hooks_fire_see_batch_and_position_and_stay(family):
    (model, hf), shapes = tiny.build(family, system="Be safe.", bridged=True), []

    def hook(x, hook):
        shapes.append(tuple(x.shape))
        return x + RAW[1].to(x)

    model.lens.add_hook("blocks.1.hook_resid_pre", hook)
    assert model.runner.why_padded == "it carries hooks"
    for _ in range(2):
        ours = model.logprobs(PROMPTS[:3], rs.steer(R[1], 0.5))
    assert shapes == [(3, len(tokens(model, PROMPTS[1])), 32)] * 2
    theirs, _ = naive.forward(hf, tokens(model, PROMPTS[2]), naive.addition(1.5 * RAW[1], 1))
    assert naive.error(ours[2], theirs.log_softmax(-1)) < 1e-4


@pytest.mark.parametrize("site", ["resid_pre", "attn_out", "mlp_out", "mlp_neurons", "resid_post"])
@pytest.mark.parametrize("family", BRIDGED + ["hooked"] * HAS_HOOKED)
def test_a_capture_sees_a_users_hook_at_its_own_site(family, site):
    model = tiny.build(family, bridged=True)[0]
    plain = model.capture(PROMPTS[:3], site, layers=1).values
    with model.lens.hooks(fwd_hooks=[(model.hook_name(site, 1), lambda x, hook: 2 * x)]):
        assert naive.error(model.capture(PROMPTS[:3], site, layers=1).values, 2 * plain) < 1e-4


@pytest.mark.parametrize("failure", [ZeroDivisionError, KeyboardInterrupt])
def test_the_call_after_a_failure_equals_the_baseline(pair, failure):
    model, _ = pair
    baseline = model.logprobs(PROMPTS)

    def fail(x):
        raise failure

    with pytest.raises(failure):
        model.generate(PROMPTS, rs.ablate(R[1]) + rs.edit(fail, layers=2))
    assert torch.equal(model.logprobs(PROMPTS), baseline)
    assert model.runner.why_padded != "it carries hooks"


def test_a_bridge_takes_the_tree_and_a_layout_can_be_insisted_on():
    assert [built(name, "bridged")[0].layout for name in BRIDGED] == ["tree"] * 8 + ["padded"]
    with pytest.raises(ValueError, match="cannot take the prefix tree"):
        tiny.build("bloom", "tree")[0].logprobs("Hi")
