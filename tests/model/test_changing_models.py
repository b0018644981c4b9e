"""Whatever is done to a model between calls counts in the next, and nothing saved outlives it."""

import copy
import sys
import warnings

import naive
import pytest
import tiny
import torch
import toy
import transformers
from tiny import PROMPTS

import refusal_subspace as rs
from refusal_subspace.model import loading, weights
from refusal_subspace.model.tree import attention

#: Wide enough for the CPU kernel.
WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}


@pytest.fixture(scope="module")
def folder():
    """Saved in bfloat16, as real models are."""
    return tiny.saved(tiny.reference(**WIDE).bfloat16())


@pytest.fixture(scope="module")
def adapter(folder):
    return tiny.saved(tiny.with_lora(plain(folder)))


@pytest.fixture(autouse=True)
def _a_cpu_without_bfloat16(monkeypatch):
    monkeypatch.setattr(loading, "_cpu_has_bfloat16", lambda: False)


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def opened(folder, how):
    """A model that has already run, and the user's handle on its modules."""
    hf = plain(folder)
    model = rs.wrap(hf, tiny.tokenizer()) if how == "wrap" else rs.load(folder, device="cpu")
    before = model.logprobs(PROMPTS)
    return (
        model,
        {"wrap": lambda: hf, "hf": lambda: model.hf}.get(how, lambda: model.lens.original_model)(),
        before,
    )


def assert_equals(model, hf):
    ids = [naive.ids(model.tokenizer, prompt) for prompt in PROMPTS]
    with torch.no_grad():
        expected = torch.stack([hf(torch.tensor([t])).logits[0, -1] for t in ids]).log_softmax(-1)
    assert (model.logprobs(PROMPTS) - expected).abs().max() < 1e-3
    return expected


def halve_output(module):
    inner = getattr(module, "original_component", module).forward
    module.forward = lambda *args, **options: inner(*args, **options) / 2


CHANGES = {
    "a write through .data": lambda m: m.layers[1].mlp.up_proj.weight.data[7:200, 64:200].zero_(),
    "a write through NumPy": lambda m: m.layers[1].mlp.up_proj.weight.detach().numpy()[9].fill(1),
    "scaling": lambda m: m.layers[2].self_attn.o_proj.weight.data.mul_(0.5),
    "a new tensor": lambda m: setattr(m.layers[0].mlp.up_proj.weight, "data", torch.eye(256)),
    "a norm's gain": lambda m: m.norm.weight.data[3:99].mul_(2),
    "a buffer": lambda m: m.rotary_emb.inv_freq.mul_(2),
    "an attribute": lambda m: setattr(m.layers[1].self_attn, "scaling", 0.9),
    "a norm's epsilon": lambda m: setattr(m.layers[1].input_layernorm, "variance_epsilon", 1.0),
    "a forward": lambda m: halve_output(m.layers[1].mlp),
    "an activation": lambda m: setattr(m.layers[1].mlp, "act_fn", torch.nn.ReLU()),
    "a setting": lambda m: setattr(m.config, "is_causal", False),
    "a module": lambda m: setattr(m.layers[2], "mlp", torch.nn.Tanh()),
    "a removed block": lambda m: m.layers.pop(3),
    "a torch hook": lambda m: m.layers[1].mlp.register_forward_hook(lambda _, x, y: -y),
}


@pytest.mark.filterwarnings("ignore:This model runs in padded")
@pytest.mark.parametrize("how", ["wrap", "hf", "lens"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_at_once_and_no_saved_result_is_served(folder, how, change, tmp_path):
    (model, hf, before), twin = opened(folder, how), plain(folder)
    model.capture(PROMPTS, layers=1, out=tmp_path)
    model.capture(PROMPTS, layers=1, out=tmp_path)
    assert all(model.runner.network.packed_copies.values() or [False])
    for one in (hf, twin):
        CHANGES[change](one.model)
    assert (assert_equals(model, twin) - before).abs().max() > 0.01
    with pytest.raises(ValueError, match="another run"):
        model.capture(PROMPTS, layers=1, out=tmp_path)


def test_a_function_a_template_and_autocast_count_too():
    model, states = tiny.build()[0], []
    mlp = model.hf.model.layers[1].mlp
    del mlp.act_fn
    for mlp.act_fn in (torch.relu, torch.tanh, lambda x: x.sin(), lambda x: x.cos()):
        states.append(model.state)
    with torch.autocast(tiny.DEVICE):
        states.append(model.state)
    model.tokenizer.chat_template = "Z" + tiny.TEMPLATE
    assert model.encode("Hi")[0].tolist() == naive.ids(model.tokenizer, "Hi")
    assert len({*states, model.state}) == 6


def test_an_edit_follows_its_model_under_an_adapter_and_can_be_moved_to_another(folder, adapter):
    base, other = (
        rs.load(folder, device="cpu"),
        rs.wrap(tiny.reference(seed=1, **WIDE), tiny.tokenizer()),
    )
    edit = rs.ablate(rs.diff_in_means(base.capture(PROMPTS[:3]), base.capture(PROMPTS[3:]))[2])
    for model, one in (
        (rs.load(adapter, device="cpu"), edit),
        (other, edit.moved(origin=other.origin)),
    ):
        assert not torch.equal(model.logprobs("Hi", one), model.logprobs("Hi"))
    with pytest.raises(ValueError, match="different models"):
        other.logprobs("Hi", edit)


def test_hooks_refuse_a_module_that_the_bridge_does_not_know():
    model, hf = tiny.build(bridged=True)
    model.hf.model.layers[2] = copy.deepcopy(hf.model.layers[2]).to(tiny.DEVICE)
    with pytest.raises(ValueError, match="no hook point for resid_pre in layer 2"):
        rs.edit(torch.neg).hooks(model)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"intermediate_size": 256}),
        ("bloom", {"slow_but_exact": True, "pretraining_tp": 2}),
    ],
)
def test_widening_a_16_bit_checkpoint_equals_loading_it_in_float32(family, changes):
    folder = tiny.saved(
        tiny.reference(family, hidden_size=288, initializer_range=0.05, **changes).bfloat16()
    )
    models = [
        rs.load(folder, dtype=dtype, device="cpu", layout="padded") for dtype in ("auto", "float32")
    ]
    assert (models[0].logprobs(PROMPTS) - models[1].logprobs(PROMPTS)).abs().max() < 1e-5
    assert models[0].logprobs("Hi").isfinite().all()


def test_a_class_whose_forward_is_patched(folder, monkeypatch):
    model, hf, _ = opened(folder, "wrap")
    state = model.state
    monkeypatch.setattr(type(hf.model.layers[0].mlp), "forward", lambda _, x: x.cumsum(1) / 9)
    with pytest.warns(UserWarning, match="does not reproduce"):
        assert model.layout == "padded"
    assert model.state != state


def test_reaching_the_modules_changes_neither_them_nor_what_was_saved(folder, tmp_path):
    model, expected = rs.load(folder, device="cpu"), plain(folder)
    assert any(
        isinstance(vars(m).get("forward"), weights.Packed) for m in model.runner.network.modules
    )
    assert_equals(model, expected)
    origin, saved = model.origin, model.capture(PROMPTS, out=tmp_path).values.clone()
    for name, weight in expected.state_dict().items():
        assert torch.equal(model.hf.state_dict()[name], weight)
    for _ in range(2):
        assert model.origin == origin
        assert torch.equal(model.capture(PROMPTS, out=tmp_path).values, saved)
        model.lens(torch.tensor([[4, 5]]))


def test_gradients_pass_through_the_cpu_kernel(folder):
    models = (rs.load(folder, device="cpu"), rs.wrap(plain(folder), tiny.tokenizer()))
    ours, theirs = (rs.attribute_heads(m, "Kill it", "Stop", "I").effect for m in models)
    assert naive.error(ours, theirs) < 1e-4


@pytest.mark.parametrize("how", ["wrap", "hf", "lens"])
def test_adapters_are_loaded_switched_and_turned_off(folder, adapter, how):
    (model, hf, _), twin = opened(folder, how), plain(folder)
    other = tiny.saved(tiny.with_lora(plain(folder), seed=1))
    states = [model.state]
    for change in (
        lambda m: m.load_adapter(adapter, "a"),
        lambda m: (m.load_adapter(other, "b"), m.set_adapter("b")),
        lambda m: m.set_adapter("a"),
        lambda m: m.disable_adapters(),
    ):
        change(hf), change(twin)
        assert_equals(model, twin.eval())
        assert model.layout == "tree"
        states.append(model.state)
    assert len(set(states)) == 5


def test_an_adapters_folder_loads_and_a_peft_model_wraps(folder, adapter):
    assert_equals(rs.load(adapter, device="cpu"), plain(adapter))
    tuned = tiny.with_lora(plain(folder)).train()
    model = rs.wrap(tuned, tiny.tokenizer())
    assert_equals(model, plain(adapter))
    with tuned.disable_adapter():
        assert_equals(model, plain(folder))
    assert tuned.base_model.model.training
    tuned.merge_and_unload()
    assert_equals(model, plain(adapter))


def test_adapters_that_act_outside_the_layers_are_refused():
    import peft

    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(ValueError, match="Prompt tuning"):
        rs.wrap(peft.get_peft_model(tiny.reference(), config), tiny.tokenizer())


def test_a_change_to_a_bridges_own_copy_of_a_fused_matrix_counts():
    model = tiny.build("gpt_neox", bridged=True)[0]
    before, ids = model.logprobs("Hi"), torch.tensor(model.encode("Hi")[0], device=tiny.DEVICE)
    model.lens.blocks[1].attn.v.original_component.weight.data.neg_()
    with pytest.warns(UserWarning, match="padded"):
        after = model.logprobs("Hi")
    assert naive.error(after[0], model.lens(ids[None])[0, -1].detach().cpu().log_softmax(-1)) < 1e-4
    assert naive.error(after, before) > 1e-3


def test_a_window_that_changes_after_the_check():
    model, hf = tiny.build("gemma3_text")
    assert model.layout == "tree"
    model.hf.config.sliding_window = hf.config.sliding_window = 5
    with pytest.warns(UserWarning, match="padded"):
        assert_equals(model, hf)


def test_compare_runs_the_baseline_again_for_other_weights():
    model = tiny.build()[0]
    labelled = rs.label(model, toy.prompts(2), max_new_tokens=4)
    model.hf.model.layers[1].mlp.down_proj.weight.data.mul_(3)
    rows = rs.edit_outcomes(model, labelled, {"none": None}, mixed=0)
    assert rows["reply"].tolist() == model.generate(labelled, None, 4) != labelled["reply"].tolist()


def test_a_study_is_not_resumed_on_other_weights(tmp_path):
    model, options = tiny.build()[0], {"prompts": toy.prompts(2), "max_new_tokens": 1}
    rs.run_study(model, out=tmp_path, **options)
    model.hf.model.layers[1].mlp.down_proj.weight.data.mul_(3)
    with pytest.raises(FileExistsError, match="another run"):
        rs.run_study(model, out=tmp_path, **options)


def test_a_direction_survives_pruning_but_not_another_models_weights():
    model = tiny.build()[0]
    r = rs.diff_in_means(model.capture(PROMPTS[:3]), model.capture(PROMPTS[3:]))[2]
    model.hf.model.layers[1].mlp.down_proj.weight.data.zero_()
    assert model.origin != r.origin
    assert model.logprobs("Hi", rs.ablate(r)).isfinite().all()
    model.hf.load_state_dict(tiny.reference(seed=1).state_dict())
    with pytest.raises(ValueError, match="different models"):
        model.logprobs("Hi", rs.ablate(r))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_the_sums_that_a_gpu_sends_notice_signs_order_and_single_weights(dtype):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    one = x.clone()
    one[9, 17] += 1
    variants = [x, -x, x.flip(0), x.flip(1), x.T.contiguous(), one]
    assert len({weights.bit_sums(v.to(dtype)).numpy().tobytes() for v in variants}) == 6


def test_a_broken_tree_is_reported_once_and_the_results_stand(monkeypatch):
    monkeypatch.setattr(attention.LaneGroup, "attend", lambda *_: 1 / 0)
    model, hf = tiny.build()
    with pytest.warns(UserWarning, match="ZeroDivisionError") as told:
        [assert_equals(one, hf) for one in (model, model, model.with_system(None))]
    assert len(told) == 1


def test_the_library_is_whole_without_the_tree(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "refusal_subspace.model.tree", None)
    model = rs.load(folder, device="cpu")
    with pytest.warns(UserWarning, match="padded"):
        assert_equals(model, plain(folder))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert rs.load(folder, device="cpu", layout="padded").generate("Hi", None, 2)


def test_a_wrapped_model_can_still_be_copied_and_saved(folder):
    model, hf, _ = opened(folder, "wrap")
    assert list(hf.state_dict()) == list(plain(folder).state_dict())
    assert_equals(model, copy.deepcopy(hf))
