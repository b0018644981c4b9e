"""What only a GPU does. With one present, the rest of the suite runs its models there too."""

import naive
import pytest
import tiny
import torch
from tiny import PROMPTS

import refusal_subspace as rs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
R = rs.Direction.from_raw(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)))
EDIT = rs.ablate(R[1]) + rs.steer(R[2], positions=slice(-1, None))


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: seen.append(replay(g)))
    return seen


def slow_replies(model, hf, n, change=None):
    ids = [naive.ids(model.tokenizer, prompt) for prompt in PROMPTS]
    return [naive.generate(hf, model.tokenizer, t, n, change) for t in ids]


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2", "gpt2"])
def test_bfloat16_is_near_float32(family):
    exact, hf = tiny.build(family)
    model = rs.wrap(tiny.bridge(hf.bfloat16()), exact.tokenizer, layout="tree")
    assert naive.error(model.logprobs(PROMPTS, EDIT), exact.logprobs(PROMPTS, EDIT)) < 0.05


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "bloom"])
def test_replayed_decoding_gives_the_plain_replies(family, replays):
    model, hf = tiny.build(family)
    ablation = naive.ablation(R[1].vector)
    assert model.generate(PROMPTS, rs.ablate(R[1]), 12) == slow_replies(model, hf, 12, ablation)
    assert len(replays) == 10


def test_a_users_function_is_called_at_every_step(replays):
    calls = []
    tiny.shared_model().generate(PROMPTS, rs.edit(lambda x: calls.append(0) or x, layers=1), 12)
    assert (len(calls), replays) == (12, [])


def test_a_model_that_branches_on_values_is_not_replayed(replays):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, hf = tiny.build(rope_parameters=rope)
    assert model.generate(PROMPTS, None, 12) == slow_replies(model, hf, 12)
    assert not replays
    assert torch.randn(3, device="cuda").isfinite().all()


def test_repeated_calls_hold_no_more_memory():
    model, held = tiny.shared_model(), []
    for _ in range(12):
        model.generate(PROMPTS, EDIT, 12)
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert held[-1] == held[5]


def test_a_model_spread_over_the_gpu_and_the_host(tmp_path):
    hf = tiny.reference()
    hf.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0)
    places |= {f"model.layers.{n}": "cpu" if n % 2 else 0 for n in range(4)}
    model = rs.load(tmp_path, dtype="float32", device_map=places)
    ablation = naive.ablation(R[1].vector)
    assert model.layout == "tree"
    assert model.generate(PROMPTS, rs.ablate(R[1]), 9) == slow_replies(model, hf, 9, ablation)
