"""Runs that are killed, fill the disk, or are spread over processes."""

import os
import resource
import signal
import socket
import subprocess
import sys

import pandas as pd
import pytest
import tiny
import torch

import refusal_subspace as rs
from refusal_subspace.model.capturing import _CHUNKS

PROMPTS = [f"Number {i}" for i in range(600)]
PRELUDE = """
import os, signal, sys, tiny, torch, refusal_subspace as rs
model, prompts = tiny.shared_model(), [f"Number {i}" for i in range(600)]
"""


def start(code, *args, **env):
    env = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OMP_NUM_THREADS": "1",
        **env,
    }
    command = [sys.executable, "-c", PRELUDE + code, *map(str, args)]
    return subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True)


def counting_runs(model, monkeypatch):
    sizes, run = [], model.runner.run
    monkeypatch.setattr(model.runner, "run", lambda p, *a: sizes.append(len(p)) or run(p, *a))
    return sizes


def test_a_killed_capture_resumes_to_the_uninterrupted_result(tmp_path, monkeypatch):
    killed = start(
        """
from refusal_subspace.model import capturing as module, streaming
module._CHUNKS["cuda"] = 256
write = streaming._write_chunk
def dying(file, chunk, at, total):
    write(file, chunk.take(slice(9)) if at else chunk, at, total)
    if at:
        os.kill(os.getpid(), signal.SIGKILL)
streaming._write_chunk = dying
model.capture(prompts, max_new_tokens=2, out=sys.argv[1])
""",
        tmp_path / "run",
    )
    monkeypatch.setitem(_CHUNKS, "cuda", 256)
    model = tiny.shared_model()
    whole = model.capture(PROMPTS, max_new_tokens=2, out=tmp_path / "whole")
    assert killed.wait(300) == -signal.SIGKILL, killed.stderr.read()
    with pytest.raises(ValueError, match="unfinished"):
        rs.Activations.load(tmp_path / "run")
    sizes = counting_runs(model, monkeypatch)
    resumed = model.capture(PROMPTS, max_new_tokens=2, out=tmp_path / "run")
    assert sum(sizes) == 600 - 256
    assert resumed.rows.equals(whole.rows)
    torch.testing.assert_close(resumed.values, whole.values)
    torch.testing.assert_close(resumed.values, model.capture(PROMPTS).values, atol=1e-4, rtol=1e-4)


def test_changed_inputs_are_never_served_stale_results(tmp_path):
    model = tiny.shared_model()
    r = rs.Direction.from_raw(torch.ones(4, 32))
    saved = model.capture(PROMPTS[:5], edit=rs.steer(r[1]), out=tmp_path).values.clone()
    for other, prompts, edit in (
        (model, PROMPTS[1:6], rs.steer(r[1])),
        (model, PROMPTS[:5], rs.steer(-r[1])),
        (model, PROMPTS[:5], rs.edit(torch.neg)),
        (model.with_system("Be safe."), PROMPTS[:5], rs.steer(r[1])),
        (tiny.build(seed=1)[0], PROMPTS[:5], rs.steer(r[1])),
    ):
        with pytest.raises(FileExistsError, match="another run"):
            other.capture(prompts, edit=edit, out=tmp_path)
    assert torch.equal(model.capture(PROMPTS[:5], edit=rs.steer(r[1]), out=tmp_path).values, saved)


def test_a_full_disk_loses_no_earlier_work(tmp_path):
    small, large = (rs.Activations(torch.randn(n, 4, 32)) for n in (3, 5000))
    small.save(tmp_path)
    files, limits = set(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            large.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert torch.equal(rs.Activations.load(tmp_path).values, small.values)
    assert set(tmp_path.iterdir()) == files


def test_two_processes_give_the_one_process_result_and_a_dead_one_fails_the_run(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    code = """
acts = model.capture(prompts, max_new_tokens=3, out=sys.argv[1])
assert model.generate(prompts[:1], None, 3) == acts.rows["reply"].tolist()[:1]
if os.environ["RANK"] == "1":
    os.kill(os.getpid(), signal.SIGKILL)
print("survived so far", file=sys.stderr)
model.logprobs(prompts)
"""
    env = {
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
    }
    workers = [start(code, tmp_path, RANK=str(rank), **env) for rank in (0, 1)]
    errors = [worker.communicate(timeout=300)[1] for worker in workers]
    assert "survived so far" in errors[0], errors
    assert [worker.returncode for worker in workers] == [1, -signal.SIGKILL]
    shared, alone = (
        rs.Activations.load(tmp_path),
        tiny.shared_model().capture(PROMPTS, max_new_tokens=3),
    )
    assert shared.rows["reply"].tolist() == alone.rows["reply"].tolist()
    torch.testing.assert_close(shared.values, alone.values, atol=1e-4, rtol=1e-4)


def test_hooks_and_changed_weights_count_as_changed_inputs(tmp_path):
    model, _ = tiny.build()
    table = pd.DataFrame({"prompt": PROMPTS[:2], "id": [1, "x"]})
    assert model.capture(table, out=tmp_path).rows["id"].tolist() == ["1", "x"]
    hooks = [("blocks.1.hook_resid_pre", lambda x, hook: -x)]
    with model.lens.hooks(fwd_hooks=hooks), pytest.raises(FileExistsError):
        model.capture(table, out=tmp_path)
    model.lens.blocks[1].mlp.out.original_component.weight.data.neg_()
    with pytest.raises(FileExistsError):
        model.capture(table, out=tmp_path)
