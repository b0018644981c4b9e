"""Time and peak memory of capture as the number of prompts grows tenfold.

python tests/benchmarks/scaling.py [MODEL] [PROMPTS] [LAST_LAYER]
"""

import sys
import threading
import time

import psutil

import refusal_subspace as rs

name, n, last = [
    *sys.argv[1:],
    *("HuggingFaceTB/SmolLM2-135M-Instruct", 400, 3)[len(sys.argv) - 1 :],
]
model = rs.load(name, system=rs.CAUTIOUS_SYSTEM)
pool, process = rs.data.grid(rs.data.contents()), psutil.Process()
model.capture(pool[:50], layers=int(last))


def watch(peak, done):
    while not done.wait(0.02):
        peak[0] = max(peak[0], process.memory_info().rss)


base = process.memory_info().rss
for count in (int(n), 10 * int(n)):
    prompts, peak, done = rs.data.sample(pool, count), [0], threading.Event()
    threading.Thread(target=watch, args=(peak, done)).start()
    start = time.perf_counter()
    result = model.capture(prompts, layers=range(int(last) + 1)).values.nbytes
    seconds = time.perf_counter() - start
    done.set()
    extra = (peak[0] - base - result) / 1e6
    print(f"{len(prompts)} prompts: {seconds:.1f} s, {extra:.0f} MB beyond the model and result")
