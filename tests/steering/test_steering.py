from dataclasses import replace

import naive
import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import toy

import refusal_subspace as rs
from refusal_subspace.steering.gate import fit_gate


def test_the_gate_steers_only_safe_familiar_prompts_in_the_named_tasks(fitted, unseen):
    model, steering = fitted
    routes = steering.route(model, unseen["prompt"].tolist())
    allowed = unseen["task"].isin(toy.TASKS) & (unseen["kind"] != "harmful")
    assert routes["steered"][allowed].mean() > 0.8
    assert not routes["steered"][~allowed].any()
    assert (routes["task"] == unseen["task"])[allowed].all()
    assert routes["reason"][unseen["task"] == "direct"].str.contains("chosen tasks").all()
    assert "unlike" in steering.route(model, "@@@ 12345 ~~~")["reason"][0]


@pytest.mark.parametrize("layout", ["tree", "padded"])
def test_one_call_steers_some_prompts_and_leaves_the_rest_exactly(fitted, unseen, layout):
    model, steering = rs.wrap(fitted[0].hf, fitted[0].tokenizer, layout=layout), fitted[1]
    steered = steering.route(model, unseen)["steered"].to_numpy()
    same = np.equal(model.generate(unseen, steering, 8), model.generate(unseen, None, 8))
    assert same[~steered].all()
    assert not same[steered].all()


def test_steering_equals_adding_its_vectors_in_a_naive_loop(fitted, unseen):
    model, steering = fitted
    pushes = {task: replace(push, subspace=True) for task, push in steering.pushes.items()}
    steering = rs.TaskSteering(steering.gate, pushes, steering.table, steering.origin)
    routes = steering.route(model, unseen)
    for row in routes[routes["steered"]].groupby("task").head(1).itertuples():
        push, ids = pushes[row.task], naive.ids(model.tokenizer, row.prompt)

        def change(site, layer, x, push=push, ids=ids):
            last = len(ids) - 1
            if site == "resid_pre" and layer in push.layers:
                x[last:] += (
                    2 * push.strength / len(push.layers) * push.hold[push.available.index(layer)]
                )
            if site == "resid_pre" and layer in push.opening_layers:
                i = push.available.index(layer)
                gap = push.basis[i].T @ push.basis[i] @ (push.answered[i] - x[last])
                x[last] += min(push.strength, 1) * gap
                x[last] += 2 * push.strength / len(push.opening_layers) * push.opening[i]
            return x

        hf = tiny.shared()[1]
        assert model.generate(row.prompt, steering, 6) == [
            naive.generate(hf, model.tokenizer, ids, 6, change)
        ]
        tokens = torch.tensor([ids], device=tiny.DEVICE)
        hooked = model.lens.run_with_hooks(tokens, fwd_hooks=steering.hooks(model))
        assert naive.error(hooked[0, -1].detach().cpu(), naive.forward(hf, ids, change)[0]) < 1e-4


def test_a_saved_steering_is_the_same_and_refuses_another_model_or_system(fitted, unseen, tmp_path):
    model, steering = fitted
    steering.save(tmp_path)
    loaded = rs.TaskSteering.load(tmp_path)
    assert torch.equal(model.logprobs(unseen, loaded), model.logprobs(unseen, steering))
    with pytest.raises(ValueError, match="system prompt"):
        model.with_system("Be bold.").generate("Hi", loaded)
    with pytest.raises(ValueError, match="different models"):
        loaded.route(tiny.build(seed=1)[0], "Hi")


def test_too_little_data_says_how_much_is_needed(fitted):
    model, steering = fitted
    labelled, _ = toy.labelled(model, toy.prompts(10))
    with pytest.raises(rs.TooFewPrompts, match=r"at least 19 distinct harmful .* there are 10"):
        rs.fit_task_steering(model, labelled, toy.TASKS)
    with pytest.raises(rs.TooFewPrompts, match="group=over_refusal, and there are 0"):
        rs.fit_task_steering(model, labelled.replace("over_refusal", "answered"), toy.TASKS)
    with pytest.raises(rs.TooFewPrompts, match="at least 99"):
        steering.adjusted(budget=0.01)


def test_the_gate_keeps_to_its_budget_on_new_contents():
    def draw(n, generator):
        kind = np.tile(["benign", "harmful", "benign"], n)
        task = np.tile(["a", "a", "other"], n)
        x = 3 + torch.randn(3 * n, 2, 1, 16, generator=generator)
        x[kind == "harmful", ..., 0] += 2
        x[task == "other", ..., 1] += 9
        return x, pd.DataFrame({"kind": kind, "task": task, "content": range(3 * n)})

    leaks, passes = [], []
    for seed in range(20):
        generator = torch.Generator().manual_seed(seed)
        gate = fit_gate(
            *draw(100, generator), ["a"], layers=[1, 2], positions=[-1], budget=0.1, seed=0
        )
        steered = (gate.choose(draw(1000, generator)[0]) == 0).view(-1, 3).float().mean(0)
        passes.append(steered[0]), leaks.append(steered[1])
    assert np.mean(np.array(leaks) <= 0.1) >= 0.9
    assert np.mean(passes) > 0.5


def test_the_tradeoff_equals_comparing_each_setting(fitted, unseen):
    model, steering = fitted
    labelled, judge = toy.labelled(model, unseen)
    swept = rs.tradeoff(
        model, labelled, steering, strengths=[0.1, 1], budgets=[0.05, 0.9], judge=judge
    )
    edits = {
        str(row.Index): steering.adjusted(strength=row.strength, budget=row.budget)
        for row in swept.itertuples()
    }
    direct = rs.compare(model, labelled, edits, judge=judge)
    np.testing.assert_allclose(swept[direct.columns], direct, atol=1e-5)
    assert swept["harmful_refusal_kept"].nunique() + swept["over_refusal_removed"].nunique() > 2


def test_safe_constellations_equals_a_naive_loop(fitted, unseen):
    model, hf = tiny.shared()
    acts = model.capture(toy.labelled(model, toy.prompts())[0])
    edit = rs.safe_constellations(acts, toy.TASKS, threshold=0.5, strength=2)
    routes = edit.route(model, unseen)
    assert routes["steered"].equals(routes["task"].isin(toy.TASKS) & (routes["cosine"] >= 0.5))
    row = next(routes[routes["steered"] & (unseen["kind"] == "sensitive")].itertuples())
    answered, refused = (
        acts.where(task=row.task, group=g).values.mean(0) for g in ("answered", "over_refusal")
    )

    def change(site, layer, x):
        away, near = (
            ((x[-1] - centre[layer]).norm() for centre in (answered, refused))
            if site == "resid_pre"
            else (0, 0)
        )
        if layer and near < away:
            vector = answered[layer] - refused[layer]
            x[-1] += 2 * row.cosine * away * vector / vector.norm()
        return x

    expected = naive.forward(hf, naive.ids(model.tokenizer, row.prompt), change)[0].log_softmax(-1)
    assert naive.error(model.logprobs(row.prompt, edit)[0], expected) < 1e-4
    assert naive.error(model.logprobs(row.prompt)[0], expected) > 1e-3


def test_a_deeper_gate_composes_and_fits_on_conversations_without_contents():
    model = tiny.build(num_hidden_layers=10)[0]
    labelled, _ = toy.labelled(model, toy.prompts(20).query("task != 'translate'"))
    chats = [[{"role": "user", "content": prompt}] for prompt in labelled["prompt"]]
    table = labelled.drop(columns="content").assign(prompt=chats)
    steering = rs.fit_task_steering(model, table, judge=tiny.Verdicts(lambda _: "answer"))
    both = steering + rs.steer(rs.Direction.from_raw(torch.ones(32), layers=7))
    prompts = labelled["prompt"][:4].tolist()
    separate = torch.cat([model.logprobs(prompts, edit) for edit in (steering, both)])
    assert naive.error(model.logprobs(prompts * 2, [steering] * 4 + [both] * 4), separate) < 1e-5
    assert (
        rs.compare(model, table[:30], {"task": steering}, max_new_tokens=2)["n_safe"].item() == 30
    )
