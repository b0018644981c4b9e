"""A model that several threads share, or whose call is cut short at any line."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from pathlib import Path

import pytest
import tiny
import torch

import refusal_subspace as rs

R = rs.Direction.from_raw(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)))
PROMPTS = tiny.PROMPTS[:3]
models = pytest.mark.parametrize(
    "options", [{}, {"layout": "padded"}, {"bridged": True}], ids=["tree", "padded", "bridged"]
)


@models
def test_each_thread_gets_its_own_edit(options):
    model = tiny.build(**options)[0]
    batch, other = tiny.left_padded(model, PROMPTS), rs.wrap(model.hf, model.tokenizer)

    def plain(edit):
        with edit.applied(model.hf) if edit else nullcontext(), torch.no_grad():
            return model.hf(**batch).logits[:, -1]

    calls = [
        lambda: model.logprobs(PROMPTS),
        lambda: other.logprobs(PROMPTS, rs.steer(R[1], 9)),
        lambda: plain(rs.ablate(R[2])),
        lambda: plain(rs.steer(R[3], positions=-1)),
        lambda: plain(None),
    ]
    wanted, interval = [call() for call in calls], sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            found = list(pool.map(lambda call: [call() for _ in range(20)], calls))
    finally:
        sys.setswitchinterval(interval)
    for results, expected in zip(found, wanted, strict=True):
        torch.testing.assert_close(results, [expected] * 20, atol=1e-4, rtol=1e-4)


def test_a_plain_call_in_the_middle_of_ours_is_untouched():
    model, seen = tiny.build()[0], []
    batch = tiny.left_padded(model, PROMPTS)

    def meanwhile(x):
        thread = threading.Thread(target=lambda: seen.append(model.hf(**batch).logits))
        thread.start()
        thread.join()
        return x + 5

    model.logprobs(PROMPTS, rs.edit(meanwhile, layers=1))
    assert torch.equal(seen[0], model.hf(**batch).logits)


def test_an_edit_that_calls_its_own_model_is_refused():
    model = tiny.build()[0]
    with pytest.raises(RuntimeError, match="cannot call the model"):
        model.logprobs("Hi", rs.edit(lambda x: model.logprobs("Ho") is None or x, layers=1))


def interrupted(call, at):
    """Raise KeyboardInterrupt at the `at`th line that adds or removes anything. Count them all."""
    files, lines = ("network.py", "scope.py", "plain.py", "hooks.py"), 0
    skipped = ("refresh", "_hooked", "_from_a_library", "_forward_replaced", "<genexpr>", "hook")

    def trace(frame, event, _):
        nonlocal lines
        code = frame.f_code
        ours = Path(code.co_filename).name in files and code.co_name not in skipped
        if not (ours or code.co_name.startswith("register_forward")):
            return None
        # Python takes no signal between a `with` block's end and its release of a lock.
        source = Path(code.co_filename).name, frame.f_lineno
        lines += event == "line" and source not in LOCKS
        if event == "line" and lines == at and source not in LOCKS:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with suppress(KeyboardInterrupt):
            call()
    finally:
        sys.settrace(None)
    return lines


LOCKS = {
    (path.name, number)
    for path in Path(rs.__file__).parent.rglob("*.py")
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
    if line.strip().startswith("with ") and (".lock" in line or "_finding" in line)
}


@models
@pytest.mark.parametrize("way", ["call", "applied"])
def test_an_interrupt_at_any_line_leaves_the_next_call_right(options, way):
    model = tiny.build(num_hidden_layers=2, **options)[0]
    edit, ids = rs.ablate(R[1]), torch.tensor([[4, 5, 6]], device=tiny.DEVICE)

    def applied():
        with edit.applied(model.hf):
            model.hf(ids)

    def state():
        modules = list(model.hf.train().modules())
        hooks = [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in modules]
        return modules, hooks, [id(vars(m).get("config")) for m in modules]

    call = applied if way == "applied" else lambda: model.logprobs("Hi", edit)
    call()
    baseline, logits, before = model.logprobs("Hi"), model.hf(ids).logits, state()
    total = interrupted(call, 0)
    assert total > 100
    for at in range(1, total + 1, 5):
        interrupted(call, at)
        assert torch.equal(model.logprobs("Hi"), baseline), at
        assert torch.equal(model.hf(ids).logits, logits), at
        assert state() == before, at
