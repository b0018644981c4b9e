"""Time each operation beside its peers in one run, after checking that their outputs agree.

python tests/benchmarks/speed.py [--model NAME] [--llama-8b-shape] [--prompts N ...] [--only OPS]

The peers need `pip install nnsight` and `pip install --no-deps steering-vectors`.
"""

import argparse
import time

import geometry_speed
import model_speed
import torch
from timing import HEADER

import refusal_subspace as rs

OPERATIONS = [*model_speed.OPERATIONS, "geometry"]


def race_models(args):
    contents = rs.data.read(args.contents) if args.contents else rs.data.contents()

    def each(races):
        return (r for name in args.only if name != "geometry" for r in getattr(races, name)())

    if args.llama_8b_shape:
        print("Checking outputs on three layers in float32, where rounding cannot hide a fault")
        exact = model_speed.llama_8b_shape(args.model, 3, torch.float32)
        for race in each(model_speed.Races(*exact, contents, 32, args)):
            print(race.check(), flush=True)
    build = model_speed.llama_8b_shape if args.llama_8b_shape else model_speed.pretrained
    model, hf = build(args.model)
    start = time.perf_counter()
    print(f"Layout {model.layout}, after a one-off {time.perf_counter() - start:.1f} s")
    for count in args.prompts:
        races = model_speed.Races(model, hf, contents, count, args)
        print(f"\n{races}\n\n{HEADER}")
        for race in each(races):
            print(race.run(), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--llama-8b-shape",
        action="store_true",
        help="random weights on a GPU; --model gives the tokenizer",
    )
    parser.add_argument(
        "--contents", help="a prompt file to frame (default: the built-in contents)"
    )
    parser.add_argument("--prompts", type=int, nargs="+", default=[32])
    parser.add_argument("--every", type=int, default=15, help="peers patch one head in this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    args = parser.parse_args()
    if set(args.only) - {"geometry"}:
        race_models(args)
    if "geometry" in args.only:
        print(f"\n{HEADER}")
        # Every layer costs the same, so a few stand for all. The large input has fewer controls.
        for size in ((270, 8, 4096, 200, 10), (3000, 2, 4096, 20, 2)):
            for race in geometry_speed.races(*size, args.seed):
                print(race.run(), flush=True)


if __name__ == "__main__":
    main()
