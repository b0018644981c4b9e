import naive
import pytest
import tiny
import torch
from tiny import PROMPTS

import refusal_subspace as rs
from refusal_subspace.model import runner

R = rs.Direction.from_raw(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)))
layouts = pytest.mark.parametrize("layout", ["tree", "padded"])


@layouts
def test_running_out_of_memory_shrinks_the_budget_and_carries_on(layout):
    model, _ = tiny.build(layout=layout)
    prompts = [f"{i} is a number" for i in range(40)]

    def cramped(x):
        if len(x) > 200:
            raise torch.OutOfMemoryError("out of memory")
        return x

    expected = model.generate(prompts, None, 3)
    assert model.generate(prompts, rs.edit(cramped, layers=1), 3) == expected
    assert model.runner.budget < 400


def test_a_batch_holds_a_bounded_number_of_outputs(monkeypatch):
    model, sizes = tiny.build()[0], []
    expected = model.capture(["Hi"] * 50, positions=None).values
    monkeypatch.setattr(runner, "_OUTPUTS_PER_TOKEN", 10)
    model.runner.budget = 1000
    monkeypatch.setattr(
        model.runner, "_check_finite", lambda part, _: sizes.append(part.captured.numel())
    )
    torch.testing.assert_close(model.capture(["Hi"] * 50, positions=None).values, expected)
    assert 5000 < max(sizes) <= 10_000


@layouts
def test_generation_stops_at_any_stop_token(layout):
    model, hf = tiny.build(layout=layout)
    ids = [naive.ids(model.tokenizer, prompt) for prompt in PROMPTS]
    stop = [2, int(naive.forward(hf, ids[0])[0].argmax()), *range(100, 140)]
    model.hf.generation_config.eos_token_id = stop
    replies = model.generate(PROMPTS, max_new_tokens=8)
    assert replies == [naive.generate(hf, model.tokenizer, t, 8, stop=stop) for t in ids]
    assert replies[0] == ""


def test_sampling_is_seeded_whatever_the_batches_and_follows_the_distribution():
    model, _ = tiny.build()
    first = model.generate(PROMPTS, None, 5, temperature=1.0, seed=3)
    assert first[0] != first[3]
    assert first != model.generate(PROMPTS, None, 5, temperature=1.0, seed=4)
    draws = model.generate(["Hi"] * 2000, None, 1, temperature=0.5)
    chance = (model.logprobs("Hi")[0] / 0.5).softmax(-1)
    likeliest = model.tokenizer.decode(chance.argmax())
    same = [model.tokenizer.decode(token) == likeliest for token in range(259)]
    assert draws.count(likeliest) / 2000 == pytest.approx(float(chance[same].sum()), abs=0.04)
    model.runner.budget = 8
    assert model.generate(PROMPTS, None, 5, temperature=1.0, seed=3) == first


@layouts
def test_strength_zero_and_no_layers_are_exactly_the_baseline(layout):
    model, _ = tiny.shared(layout=layout)
    for edit in (rs.steer(R[1], 0), rs.steer(R[1], layers=[]), rs.ablate(R[1], layers=[])):
        assert torch.equal(model.logprobs(PROMPTS, edit), model.logprobs(PROMPTS))


def test_hooks_keep_absolute_positions_through_cached_decoding():
    model, _ = tiny.shared()
    edit = rs.steer(R[1], 3, positions=[2, -1]) + rs.steer(R[2], 3, positions=slice(23, 25))
    ids = torch.tensor(model.encode("Hi")[0], device=tiny.DEVICE)[None]
    with model.lens.hooks(fwd_hooks=edit.hooks(model)):
        new = model.lens.original_model.generate(
            ids, max_new_tokens=6, do_sample=False, pad_token_id=2
        )
    reply = model.tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True)
    assert [reply] == model.generate("Hi", edit, 6) != model.generate("Hi", None, 6)


@layouts
def test_overflow_names_the_layer_and_dtype(layout):
    model = rs.wrap(tiny.bridge(tiny.reference().half()), tiny.tokenizer(), layout=layout)
    assert model.logprobs(PROMPTS, rs.ablate(R[1]) + rs.steer(R[2])).isfinite().all()
    for call in (model.logprobs, model.generate, model.capture):
        with pytest.raises(FloatingPointError, match=r"layer 2, in torch\.float16"):
            call(PROMPTS, edit=rs.steer(R[2], 1e6))


def test_nan_at_a_padded_position_never_reaches_a_result():
    model, _ = tiny.build()
    expected = model.capture(PROMPTS[:3], "mlp_out", layers=3).values
    lengths = torch.tensor([len(ids) for ids in model.encode(sorted(PROMPTS[:3], key=len)[::-1])])

    def poison(x, hook):
        padding = torch.arange(x.shape[1]) < (x.shape[1] - lengths)[:, None]
        return x.masked_fill(padding[..., None].to(x.device), torch.nan)

    model.lens.add_hook("blocks.1.hook_mlp_out", poison)
    torch.testing.assert_close(model.capture(PROMPTS[:3], "mlp_out", layers=3).values, expected)
    assert model.logprobs(PROMPTS[:3]).isfinite().all()


def test_capture_at_several_positions_and_with_replies():
    model, hf = tiny.shared()
    acts = model.capture(PROMPTS, layers=[3, 1], positions=[-1, 4], max_new_tokens=3)
    _, seen = naive.forward(hf, naive.ids(model.tokenizer, PROMPTS[1]))
    assert naive.error(acts.where(prompt=PROMPTS[1]).layer(1), seen["resid_pre", 1][[4, -1]]) < 1e-4
    assert acts.where(position=-1).rows["reply"].tolist() == model.generate(PROMPTS, None, 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.capture("Hi", "resid_pr"), "Did you mean 'resid_pre'"),
        (lambda m: m.capture("Hi", layers=4), "no layer 4"),
        (lambda m: m.capture("Hi", positions=-99), "row 0"),
        (lambda m: m.generate("Hi", R[1]), r"rs\.ablate"),
        (lambda m: m.generate("Hi", rs.steer(R[1], layers=9)), "no layer 9"),
        (lambda m: m.logprobs("Hi", rs.edit(lambda x: None)), "must return a tensor"),
        (lambda m: rs.label("Hi", m), "order of the arguments"),
        (lambda m: rs.wrap("gpt2"), r"rs\.load"),
    ],
)
def test_likely_mistakes_say_what_to_do(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(tiny.shared_model())


def test_a_direction_from_another_model_or_site_is_refused_until_converted():
    model, other = tiny.shared_model(), tiny.build(seed=1)[0]
    r = rs.diff_in_means(model.capture(PROMPTS[:3]), model.capture(PROMPTS[3:]))
    with pytest.raises(ValueError, match="undefined at layer 0"):
        rs.ablate(r[0])
    with pytest.raises(ValueError, match="different models"):
        other.logprobs("Hi", rs.ablate(r[2]))
    assert other.logprobs("Hi", rs.ablate(r[2].moved(origin=other.origin))).isfinite().all()
    with pytest.raises(ValueError, match="input_norm"):
        rs.ablate(r[2].moved(site="input_norm"))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_edit_takes_its_device_and_dtype_from_the_activation(device):
    x = torch.ones(2, 5, 32, dtype=torch.bfloat16, device=device)
    for _, hook in (rs.ablate(R[1]) + rs.steer(R[2])).hooks(tiny.shared_model()):
        assert (hook(x).dtype, hook(x).device) == (x.dtype, x.device)


def test_a_subspace_is_ablated_under_autocast():
    plane, x = rs.Subspace(R.vectors[:2], layer=1), torch.randn(2, 5, 32)
    with torch.autocast("cpu"):
        edited = rs.ablate(plane).hooks(tiny.shared_model())[0][1](x)
    assert naive.error(edited, x - x @ plane.basis.T @ plane.basis) < 0.01
