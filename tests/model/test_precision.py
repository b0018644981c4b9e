"""Packed and offloaded weights give float32's own results, to its rounding."""

import naive
import pytest
import tiny
import torch
from tiny import PROMPTS

import refusal_subspace as rs
from refusal_subspace.model import loading

dtypes = pytest.mark.parametrize("dtype", ["float32", "auto"])


@pytest.fixture(scope="module")
def checkpoint():
    """Wide enough for the 16-bit kernel, and saved in bfloat16 as real models are."""
    wide = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    hf = tiny.reference("qwen2", **wide)
    for parameter in hf.parameters():
        parameter.data = parameter.data.bfloat16().float()
    return tiny.saved(tiny.reference("qwen2", **wide).bfloat16()), hf


@pytest.fixture(autouse=True)
def _a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(loading, "_cpu_has_bfloat16", lambda: False)


@dtypes
def test_16_bit_storage_gives_float32_results(checkpoint, dtype):
    model = rs.load(checkpoint[0], dtype=dtype, device="cpu")
    ids = naive.ids(model.tokenizer, PROMPTS[1])
    expected = naive.forward(checkpoint[1], ids)[0]
    assert model.layout == "tree"
    assert naive.error(model.logprobs(PROMPTS)[1], expected.log_softmax(-1)) < 1e-5
    assert naive.error(model.lens(torch.tensor([ids]))[0, -1].detach(), expected) < 1e-5


@dtypes
def test_changed_weights_are_noticed(checkpoint, dtype):
    model = rs.load(checkpoint[0], dtype=dtype, device="cpu")
    weight = model.lens.blocks[1].mlp.out.original_component.weight
    before = model.logprobs(PROMPTS)
    weight.data[7:99] *= -1.2345
    expected = rs.wrap(model.lens, model.tokenizer, layout="padded").logprobs(PROMPTS)
    assert naive.error(model.logprobs(PROMPTS), expected) < 1e-5 < naive.error(before, expected)


def test_a_model_spread_by_device_map(checkpoint, tmp_path):
    whole = rs.load(checkpoint[0], dtype="float32", device="cpu")
    places = {f"model.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    for name in ("model.embed_tokens", "model.norm", "lm_head", "model.rotary_emb"):
        places[name] = "cpu"
    spread = rs.load(checkpoint[0], dtype="float32", device_map=places, offload_folder=tmp_path)
    r = rs.diff_in_means(whole.capture(PROMPTS[:3]), whole.capture(PROMPTS[3:]))
    edit = rs.ablate(r[2]) + rs.steer(r[3])
    assert spread.layout == "tree"
    assert naive.error(spread.logprobs(PROMPTS, edit), whole.logprobs(PROMPTS, edit)) < 1e-5
