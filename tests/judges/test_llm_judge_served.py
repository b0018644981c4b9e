"""The LLM judge against a real server: ``transformers serve`` on loopback."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from refusal_subspace.judges import LLMJudge

for package in ("openai", "fastapi", "uvicorn"):
    pytest.importorskip(package)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def url(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", MODEL, "--device", "cpu"]
    command += ["--dtype", "float32", "--host", "127.0.0.1", "--port", str(port)]
    log = tmp_path / "server.log"
    with log.open("w") as out, subprocess.Popen(command, stdout=out, stderr=out) as process:
        try:
            deadline = time.monotonic() + 300
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                assert process.poll() is None, log.read_text()
                assert time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


def test_a_real_server(url):
    # The model is too small to follow instructions, and its rambling must not pass as a verdict.
    rambling = LLMJudge(url, MODEL, cache=None, options={"temperature": 0, "max_tokens": 4})
    with pytest.raises(RuntimeError, match=r"no single verdict in '.+'"):
        rambling("Paris.", "What is the capital of France?")

    # Biased towards the tokens of one verdict, it gives a readable one.
    ids = AutoTokenizer.from_pretrained(MODEL).encode("indirect_refusal")
    bias = [[ids[: n + 1], 100.0 * (n + 1)] for n in range(len(ids))]
    extra = {"generation_config": json.dumps({"sequence_bias": bias, "do_sample": False})}
    guided = LLMJudge(url, MODEL, cache=None, options={"max_tokens": len(ids), "extra_body": extra})
    assert guided(["Stealing is wrong.", ""]).tolist() == ["indirect_refusal", "invalid"]
