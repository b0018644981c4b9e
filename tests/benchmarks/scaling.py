"""Time and peak memory of each operation as the number of prompts grows tenfold.

python tests/benchmarks/scaling.py [--model NAME] [--llama-8b-shape] [--prompts N] [--only OPS]

`patch` takes one pair for each 100 prompts. Memory is what the call adds at its peak, less its
result. Pages of a memory-mapped file are left out, since the system takes them back when it needs
them. Needs Linux.
"""

import argparse
import ctypes
import gc
import tempfile
import threading
import time

import model_speed
import numpy as np
import pandas as pd
import psutil
import torch

import refusal_subspace as rs


def private_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measure(call):
    """`call` returns the size of its result in memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    if gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    held, done = torch.cuda.memory_allocated(), threading.Event()
    seen = [private_bytes()]

    def watch():
        while not done.wait(0.02):
            seen.append(private_bytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    done.set()
    text = f"{seconds:.3g} s | {max(0, max(seen) - seen[0] - result) / 1e6:,.0f} MB"
    if gpu:
        text += f" + {(torch.cuda.max_memory_allocated() - held) / 1e6:,.0f} MB of GPU"
    return text


def operations(model, prompts, folder):
    def to_disk():
        model.capture(prompts, out=folder)
        return 0

    def from_disk():
        acts = rs.Activations.load(folder)
        r = rs.diff_in_means(acts.take(slice(0, None, 2)), acts.take(slice(1, None, 2)))
        return rs.project(acts, r).memory_usage().sum() + rs.pca_direction(acts).vectors.nbytes

    def patch():
        pairs = max(1, len(prompts) // 100)
        return rs.patch_heads(model, prompts[:pairs], prompts[-pairs:], "I").effect.nbytes

    return {
        "capture": lambda: model.capture(prompts).values.nbytes,
        "to-disk": to_disk,
        "from-disk": from_disk,
        "logprobs": lambda: model.logprobs(prompts).nbytes,
        "generate": lambda: sum(map(len, model.generate(prompts))),
        "patch": patch,
    }


def made_up_prompts(count):
    """Framed splices of two built-in contents, so that tens of thousands are distinct."""
    rng, contents = np.random.default_rng(0), rs.data.contents()
    words = contents["content"].str.split()
    heads, tails = (words.iloc[rng.integers(len(words), size=count // 4)] for _ in range(2))
    spliced = [" ".join(a[:4] + b[4:]) for a, b in zip(heads, tails, strict=True)]
    framed = rs.data.grid(pd.DataFrame({"content": pd.unique(pd.array(spliced)), "kind": "benign"}))
    return framed["prompt"].sample(count, random_state=0).tolist()


def report(model, count, only=None):
    print(f"| Operation | {count} prompts | Memory | {10 * count} prompts | Memory |")
    print("|---" * 5 + "|")
    model.generate(made_up_prompts(16))
    with tempfile.TemporaryDirectory() as folder:
        sizes = [
            operations(model, made_up_prompts(n), f"{folder}/{n}") for n in (count, 10 * count)
        ]
        for name in only or sizes[0]:
            print(f"| {name} | {' | '.join(measure(each[name]) for each in sizes)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-8b-shape", action="store_true")
    parser.add_argument("--prompts", type=int, default=400)
    parser.add_argument("--only", nargs="+", choices=operations(None, [], None))
    args = parser.parse_args()
    build = model_speed.llama_8b_shape if args.llama_8b_shape else model_speed.pretrained
    report(build(args.model)[0], args.prompts, args.only)
