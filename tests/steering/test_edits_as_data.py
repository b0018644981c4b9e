"""Every built-in edit saves, loads, and runs in other people's code as it does in ours."""

import copy
import json
import re
import sys
import threading
from dataclasses import replace
from pathlib import Path

import naive
import pytest
import tiny
import torch
import toy
import transformers

import refusal_subspace as rs

NAMES = ["steering", "subspace push", "SafeConstellations", "two gates", "gated and not", "linear"]


@pytest.fixture(scope="module")
def edits(fitted):
    model, steering = fitted
    acts = model.capture(toy.labelled(model, toy.prompts())[0])
    r = rs.diff_in_means(acts.where(refused=True), acts.where(refused=False))
    pushes = {task: replace(push, subspace=True) for task, push in steering.pushes.items()}
    stars = rs.safe_constellations(acts, "sentiment", threshold=0.5, strength=2)
    linear = rs.ablate(rs.subspace(acts, 2, rank=2), layers=[1, 2], positions=range(5, 9))
    linear += rs.affine_edit(r[3], acts) + rs.steer(r, layers=[1, 2], positions=slice(-2, None, 2))
    return {
        "steering": steering,
        "subspace push": rs.TaskSteering(steering.gate, pushes, steering.table, steering.origin),
        "SafeConstellations": stars,
        "two gates": steering + stars,
        "gated and not": steering + rs.steer(r[1], 0.05),
        "linear": linear,
    }


@pytest.fixture(scope="module")
def prompts(unseen):
    """Of several lengths, some steered and some not."""
    return [*unseen["prompt"][::5], "Hi"]


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_edit_is_the_same_edit(fitted, edits, prompts, name, tmp_path):
    model, edit = fitted[0], edits[name]
    edit.save(tmp_path)
    loaded = rs.Edit.load(tmp_path)
    assert (repr(loaded), loaded.digest) == (repr(edit), edit.digest)
    assert model.generate(prompts, loaded, 4) == model.generate(prompts, edit, 4)
    assert torch.equal(model.logprobs(prompts, loaded), model.logprobs(prompts, edit))
    other = tiny.build(seed=1)[0]
    for call in (lambda: other.logprobs("Hi", loaded), loaded.applied(other.hf).__enter__):
        with pytest.raises(ValueError, match="different models"):
            call()


def test_code_is_never_saved_or_loaded(edits, tmp_path):
    with pytest.raises(TypeError, match="your own function"):
        (edits["linear"] + rs.edit(lambda x: x)).save(tmp_path)
    assert not list(tmp_path.iterdir())
    edits["linear"].save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["fields"]["steps"]["records"][0]["type"] = "Popen"
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="damaged"):
        rs.Edit.load(tmp_path)


WAYS = {
    "cache": {},
    "no cache": {"use_cache": False},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", NAMES)
def test_applied_in_plain_generate_equals_our_generate(fitted, edits, prompts, name, way):
    model, edit, hf = fitted[0], edits[name], tiny.reference().to(tiny.DEVICE)
    batch, before = tiny.left_padded(model, prompts), dict(vars(hf))
    expected, unedited = (model.generate(prompts, one, 6) for one in (edit, None))
    with edit.applied(hf):
        for _ in range(2):
            assert tiny.plain_replies(model, hf, batch, 6, **WAYS[way]) == expected != unedited
    assert tiny.plain_replies(model, hf, batch, 6) == unedited
    assert not {"forward", "generate"} & (vars(hf).keys() - before.keys())


@pytest.mark.parametrize("name", NAMES)
def test_applied_in_forward_passes_of_every_kind(fitted, edits, prompts, name):
    model, edit = fitted[0], edits[name]
    hf, batch = model.hf, tiny.left_padded(model, prompts)
    ids, mask = batch.values()
    expected = model.score(prompts, "ab", edit)["logprob"].to_numpy()
    a, b = model.tokenizer.convert_tokens_to_ids(["a", "b"])
    longer, wider = (torch.nn.functional.pad(x, (0, 1), value=v) for x, v in ((ids, a), (mask, 1)))

    def check(first, second):
        total = first.log_softmax(-1)[:, a] + second.log_softmax(-1)[:, b]
        assert total.cpu().numpy() == pytest.approx(expected, abs=2e-3)

    with edit.applied(hf), torch.no_grad():
        first = hf(ids, mask)
        cached = hf(longer[:, -1:], wider, past_key_values=first.past_key_values)
        check(first.logits[:, -1], cached.logits[:, -1])
        check(*(hf(x, m, use_cache=False).logits[:, -1] for x, m in ((ids, mask), (longer, wider))))
        right = [
            torch.stack([row.roll(-int((m == 0).sum())) for row, m in zip(x, mask, strict=True)])
            for x in (ids, mask)
        ]
        check(hf(*right).logits[range(len(ids)), mask.sum(1) - 1], cached.logits[:, -1])
        assert model.score(prompts, "ab")["logprob"].to_numpy() == pytest.approx(expected, abs=2e-3)
        assert model.state is None
    with edit.applied(hf, prompt_length=ids.shape[1]), torch.no_grad():
        check(*hf(longer, wider).logits[:, -2:].unbind(1))


@pytest.mark.parametrize("name", ["steering", "linear"])
def test_a_cache_remembers_its_prompt_when_copied_cut_back_or_set_aside(
    fitted, edits, prompts, name
):
    model, edit = fitted[0], edits[name]
    hf, a = model.hf, model.tokenizer.convert_tokens_to_ids("a")
    expected = model.score(prompts[0], ["aaa", "a"], edit)["logprob"].diff(-1)[0]
    ids, more = (
        tiny.left_padded(model, prompts[0])["input_ids"],
        torch.tensor([[a, a]]).to(hf.device),
    )
    with edit.applied(hf), torch.no_grad():
        cache = hf(ids).past_key_values
        hf(tiny.left_padded(model, "Another prompt")["input_ids"])
        for one in (copy.deepcopy(cache), copy.deepcopy(cache), cache, cache):
            total = hf(more, past_key_values=one).logits.log_softmax(-1)[0, :, a].sum()
            assert total.item() == pytest.approx(expected, abs=1e-3)
            one.crop(-2)


def test_applied_with_a_chunked_prefill_and_what_it_refuses(fitted, edits):
    model, edit, hf = fitted[0], edits["linear"], tiny.reference().to(tiny.DEVICE)
    batch = tiny.left_padded(model, tiny.PROMPTS[:3])
    with edit.applied(hf):
        replies = tiny.plain_replies(model, hf, batch, 5, prefill_chunk_size=8)
        hf.train().gradient_checkpointing_enable()
        with pytest.raises(ValueError, match="checkpointing"):
            hf(**batch)
    assert replies == model.generate(tiny.PROMPTS[:3], edit, 5)
    for length in (0, 2.0, [3, 4]):
        with pytest.raises(ValueError, match="prompt_length"):
            edit.applied(hf, prompt_length=length).__enter__()


def test_applied_with_beams_drafts_streamers_and_peft(fitted, unseen):
    model, steering = fitted
    routes = steering.route(model, unseen)
    prompt, hf = routes["prompt"][routes["steered"]].iloc[0], model.hf
    batch, expected = tiny.left_padded(model, prompt), model.generate(prompt, steering, 8)
    push = rs.Edit(tuple(steering.pushes[routes["task"][routes["steered"]].iloc[0]].steps()))
    with push.applied(hf):
        beams = tiny.plain_replies(model, hf, batch, 4, num_beams=3)
    streamer, streamed = transformers.TextIteratorStreamer(model.tokenizer), []
    with steering.applied(hf):
        assert tiny.plain_replies(model, hf, batch, 4, num_beams=3) == beams
        assert tiny.plain_replies(model, hf, batch, 8, prompt_lookup_num_tokens=3) == expected
        thread = threading.Thread(
            target=lambda: streamed.extend(
                tiny.plain_replies(model, hf, batch, 8, streamer=streamer)
            )
        )
        thread.start()
        thread.join()
    assert streamed == expected != model.generate(prompt, None, 8)
    tuned = tiny.with_lora(tiny.reference().to(tiny.DEVICE))
    ours = rs.wrap(tuned, model.tokenizer)
    with push.applied(tuned):
        replies = tiny.plain_replies(model, tuned, batch, 8, use_cache=False)
    assert replies == ours.generate(prompt, push, 8) != ours.generate(prompt, None, 8)


def test_hooks_act_from_the_end_of_a_prompt_that_has_a_continuation(fitted, prompts):
    model, steering = tiny.build()[0], fitted[1]
    ids, a = model.encode(prompts[0])[0].tolist(), model.tokenizer.convert_tokens_to_ids("a")
    tokens = torch.tensor([[*ids, a, a]], device=tiny.DEVICE)
    hooks = steering.hooks(model, prompt_length=len(ids))
    total = model.lens.run_with_hooks(tokens, fwd_hooks=hooks).log_softmax(-1)[0, -3:-1, a].sum()
    steered, plain = (model.score(prompts[0], "aa", e)["logprob"].item() for e in (steering, None))
    assert total.item() == pytest.approx(steered, abs=1e-3) != plain


def test_a_gate_and_its_push_in_gemma_4s_shared_cache_layers():
    model, hf = tiny.build("gemma4_text", num_kv_shared_layers=2)
    acts = model.capture(toy.labelled(model, toy.prompts(8))[0], layers=[2, 3])
    edit = rs.safe_constellations(acts, toy.TASKS, threshold=0, strength=3)
    edit += rs.steer(rs.Direction.from_raw(torch.ones(32), layers=2), positions=-1)
    prompts = acts.rows["prompt"][::7].tolist()
    with edit.applied(model.hf):
        replies = tiny.plain_replies(model, model.hf, tiny.left_padded(model, prompts), 5)
    assert replies == model.generate(prompts, edit, 5) != model.generate(prompts, None, 5)
    assert (
        naive.error(
            model.logprobs("Hi")[0], naive.forward(hf, model.encode("Hi")[0])[0].log_softmax(-1)
        )
        < 1e-4
    )


def test_two_gated_edits_added_are_still_gated(fitted, edits, unseen):
    model, steering = fitted
    labelled, judge = toy.labelled(model, unseen)
    both = {"one": steering, "twice": steering + steering.adjusted(strength=0.5), **edits}
    rows = rs.edit_outcomes(model, labelled, both, judge=judge, mixed=6)
    touched = {name: part["touched"].to_numpy() for name, part in rows.groupby("edit")}
    assert (touched["twice"] == touched["one"]).all()
    assert (touched["two gates"] == touched["one"] | touched["SafeConstellations"]).all()
    assert touched["gated and not"].all()
    assert not touched["two gates"].all()
    part = rows[rows["edit"] == "two gates"]
    assert part["reply"].tolist() == model.generate(part, edits["two gates"], 16)


def test_a_gated_generate_goes_no_deeper_than_the_contributing_page_says(fitted, prompts):
    (model, steering), stacks = fitted, set()
    package = str(Path(rs.__file__).parent)

    def profile(frame, event, _):
        stack = []
        while event == "call" and frame:
            code = frame.f_code
            if code.co_filename.startswith(package) and not code.co_name.endswith("comp>"):
                stack.append(code.co_name)
            frame = frame.f_back
        stacks.add(tuple(stack[::-1]))

    model.generate(prompts, steering, 3)
    sys.setprofile(profile)
    try:
        model.generate(prompts, steering, 3)
    finally:
        sys.setprofile(None)
    page = (Path(__file__).parents[2] / "docs/contributing.md").read_text(encoding="utf-8")
    assert tuple(re.findall(r"^\| \d \| `\w+\.(\w+)`", page, re.M)) in stacks
    assert max(map(len, stacks)) <= 9, max(stacks, key=len)
