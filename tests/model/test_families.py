"""What is particular to some families and some hardware."""

import inspect

import naive
import pytest
import tiny
import torch
import toy
import transformers
from tiny import PROMPTS

import refusal_subspace as rs
from refusal_subspace.model import families, loading

pytestmark = pytest.mark.filterwarnings("ignore:This model runs in padded")
R = rs.Direction.from_raw(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_unknown_writer_refuses_ablation_before_any_long_work(monkeypatch, dtype):
    monkeypatch.setattr(families, "_OTHER_WRITERS", ())
    hf = tiny.reference("gemma4_text")
    for block in hf.model.layers:
        block.post_per_layer_input_norm.weight.data *= 0.02
    model = rs.wrap(hf.to(dtype), tiny.tokenizer())
    assert model.logprobs(PROMPTS, rs.steer(R[1])).isfinite().all()
    monkeypatch.setattr(model.runner, "run", None)
    for call in (
        lambda: model.generate(PROMPTS, rs.ablate(R[1])),
        lambda: rs.ablate(R[1]).applied(hf).__enter__(),
        lambda: rs.run_study(model, prompts=toy.prompts(2)),
        lambda: rs.select_direction(model, PROMPTS, PROMPTS),
    ):
        with pytest.raises(ValueError, match="layer 0 changes the stream"):
            call()


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_checks_pass_in_bfloat16(family):
    model = rs.wrap(tiny.reference(family).bfloat16(), tiny.tokenizer())
    model.check_ablation()
    assert model.layout == tiny.shared(family, "auto", "Be safe.", bridged=False)[0].layout


def test_a_norm_on_the_stream_itself_refuses_ablation():
    model = tiny.build("opt", do_layer_norm_before=False)[0]
    with pytest.raises(ValueError, match="Ablation"):
        model.logprobs("Hi", rs.ablate(R[1]))


def test_llama_4s_attention_temperature_never_counts_padding():
    sizes = {**tiny.SHAPE, **tiny.WIDE, "intermediate_size_mlp": 48, "num_local_experts": 2}
    config = transformers.AutoConfig.for_model("llama4_text", floor_scale=8, **sizes)
    model = rs.wrap(transformers.AutoModelForCausalLM.from_config(config), tiny.tokenizer())
    alone = torch.cat([model.logprobs(prompt) for prompt in PROMPTS[:3]])
    torch.testing.assert_close(model.logprobs(PROMPTS[:3]), alone)


def test_a_model_that_ignores_its_mask_is_not_padded():
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=259, hidden_size=32, num_hidden_layers=2)
    hf = transformers.RwkvForCausalLM(config).eval()
    for parameter in hf.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model = rs.wrap(hf, tiny.tokenizer())
    alone = [
        hf(torch.tensor(ids)[None]).logits[0, -1].detach() for ids in model.encode(PROMPTS[:3])
    ]
    assert naive.error(model.logprobs(PROMPTS[:3]), torch.stack(alone).log_softmax(-1)) < 1e-4


@pytest.mark.parametrize(
    ("family", "call", "message"),
    [
        ("qwen3_moe", lambda m: m.capture("Hi", "mlp_neurons"), "has no mlp_neurons"),
        (
            "deepseek_v3",
            lambda m: m.capture("Hi", "mlp_neurons", layers=3),
            r"only in layers \[0, 1\]",
        ),
        ("olmo2", lambda m: m.capture("Hi", "input_norm"), "has no input_norm"),
        ("granitemoehybrid", lambda m: m.capture("Hi", "mlp_out"), "has no mlp_out"),
        ("lfm2", lambda m: rs.patch_heads(m, "a", "b", 9, heads=[(0, 1)]), "no attention layer 0"),
    ],
)
def test_a_site_that_a_model_lacks_is_named(family, call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny.shared(family)[0])


def test_neurons_can_be_steered_and_edited_but_are_not_the_stream():
    model, hf = tiny.shared()
    acts = model.capture(PROMPTS, "mlp_neurons")
    r, ids = rs.diff_in_means(acts.take([0, 1]), acts.take([2, 4]))[3], model.encode("Hi")[0]
    expected, _ = naive.forward(
        hf, ids, lambda s, n, x: x + r.raw if (s, n) == ("mlp_neurons", 3) else x
    )
    assert naive.error(model.logprobs("Hi", rs.steer(r))[0], expected.log_softmax(-1)) < 1e-4
    with pytest.raises(ValueError, match="not the residual stream"):
        rs.ablate(r)
    wide = tiny.build("gemma4_text", use_double_wide_mlp=True)[0]
    with pytest.raises(ValueError, match="differs in width"):
        wide.capture("Hi", "mlp_neurons")


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_a_longrope_reply_that_crosses_the_trained_length(family):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 26}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [2.0, 4.0, 8.0, 16.0], "factor": 4.0}
    extra = {"original_max_position_embeddings": 26} if family == "phi3" else {}
    model, hf = tiny.build(family, rope_parameters=rope, **extra)
    prompts = ["Hi", "Hey!", "A", "Long enough already"]
    batches = [{k: v.cpu() for k, v in tiny.left_padded(model, p).items()} for p in prompts]
    for n in (3, 14):
        expected = [tiny.plain_replies(model, hf, batch, n)[0] for batch in batches]
        if family == "phi3":
            afresh = [naive.generate(hf, model.tokenizer, t, n) for t in model.encode(prompts)]
            # At the crossing, older versions drop the cache and then give the model one token only.
            mended = "next_sequence_length" in inspect.getsource(hf.prepare_inputs_for_generation)
            assert expected == afresh or not mended
            expected = afresh
        assert model.generate(prompts, None, n) == expected


def test_ablation_can_spare_planted_massive_coordinates(tmp_path):
    model, hf = tiny.build()
    assert model.origin.massive == ()
    for one in (model.hf, hf):
        one.model.embed_tokens.weight.data[:, [5, 20]] = torch.tensor([900.0, -400.0])
    acts = model.capture(PROMPTS)
    rs.Direction.from_raw(R.raw, like=acts).save(tmp_path)
    r, ids = rs.Direction.load(tmp_path)[2], model.encode("Hi")[0]
    assert r.origin.massive == (5, 20)
    rest = r.vector.index_fill(0, torch.tensor([5, 20]), 0)
    for spare, unit in ((True, rest / rest.norm()), (False, r.vector)):
        expected = naive.forward(hf, ids, naive.ablation(unit))[1]["resid_post", 3][-1]
        ours = model.capture("Hi", "resid_post", rs.ablate(r, spare_massive=spare), layers=3)
        assert (ours.values[0, 0] - expected).abs().max() < 1e-2


class Float8Linear(torch.nn.Module):
    """Like FP8's layer, whose kernel has no backward pass."""

    def __init__(self, linear):
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.weight = torch.nn.Parameter((64 * linear.weight).to(torch.float8_e4m3fn), False)
        linear.weight.data = self.weight.float() / 64

    @torch.no_grad()
    def forward(self, x):
        return x @ self.weight.float().T / 64


def test_fp8_weights_have_a_fingerprint_contributions_and_gradients():
    hf, rounded = tiny.reference(), tiny.reference()
    for name, module in rounded.model.named_modules():
        if name.endswith("_proj"):
            hf.model.set_submodule(name, Float8Linear(module))
    models = [rs.wrap(one, tiny.tokenizer()) for one in (hf, rounded)]
    assert models[0].origin.fingerprint == models[1].origin.fingerprint
    assert models[0].state != models[1].state
    for method, last in ((rs.attribute_heads, 40), (rs.head_contributions, R[2])):
        ours, theirs = (method(m, PROMPTS[:2], PROMPTS[2:4], last).effect for m in models)
        assert naive.error(ours, theirs) < 1e-4


@pytest.mark.parametrize(
    ("device", "native", "stored", "expected"),
    [
        ("cpu", True, torch.float32, torch.bfloat16),
        ("cpu", False, torch.bfloat16, torch.float32),
        ("cuda", True, torch.float16, torch.bfloat16),
        ("cuda", False, torch.float16, torch.float16),
        ("cuda", False, torch.bfloat16, torch.bfloat16),
        ("mps", True, torch.bfloat16, torch.bfloat16),
        ("mps", False, torch.float16, torch.float16),
        ("mps", False, torch.bfloat16, torch.float32),
    ],
)
def test_the_default_dtype_is_the_fastest_safe_one(monkeypatch, device, native, stored, expected):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: native)
    monkeypatch.setattr(torch.backends.mps, "is_macos_or_newer", lambda *_: native)
    assert loading._best_dtype(torch.device(device), stored) == expected
    if device == "cpu":
        model = rs.load(tiny.saved(tiny.reference().to(stored)), device="cpu")
        assert model.capture("Hi").values.dtype == expected
