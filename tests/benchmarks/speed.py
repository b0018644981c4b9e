"""Time each operation beside its peers in one run, after checking that their outputs agree.

python tests/benchmarks/speed.py [--model NAME | --llama-8b-shape] [--prompts N] [--only OPS]

The peers need `pip install nnsight` and `pip install --no-deps steering-vectors`.
"""

import argparse
import copy
import time
from functools import cache, partial

import geometry_speed
import numpy as np
import torch
import transformers
from peers import Peers

import refusal_subspace as rs
from refusal_subspace.model.packing import EditTable, sort_jobs

OPERATIONS = ["capture", "logprobs", "generate", "ablated", "patch", "select", "single", "long"]
OPERATIONS += ["geometry"]


def timed(call):
    """The best of up to five runs, stopping once two seconds have been spent."""
    times = []
    while len(times) < 5 and sum(times) < 2:
        start = time.perf_counter()
        result = call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return result, min(times)


def agree(ours, theirs, exact):
    if isinstance(ours, list):
        # Random bfloat16 weights give near ties, which any change of kernel breaks differently.
        assert np.mean(np.equal(ours, theirs)) >= (0.95 if exact else 0), "replies differ"
    else:
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        assert error < (1e-3 if exact else 0.5), f"relative error {error}"


def race(name, ours, peers, check, scale=1.0, floor=None):
    result, seconds = timed(ours)
    times = {}
    for peer, call in peers.items():
        theirs, taken = timed(call)
        check(result, theirs)
        times[peer] = taken * scale
    listed = ", ".join(
        f"{peer} {taken:.3g} s" for peer, taken in sorted(times.items(), key=lambda p: p[1])
    )
    distance = f"{seconds / floor:.2f}x" if floor else ""
    ratio = min(times.values()) / seconds
    print(f"| {name} | {seconds:.3g} s | {listed} | {ratio:.2f}x | {distance} |", flush=True)


def build(args):
    if not args.llama_8b_shape:
        model = rs.load(
            args.model,
            system=rs.CAUTIOUS_SYSTEM,
            dtype="auto" if torch.cuda.is_available() else "float32",
        )
        hf = transformers.AutoModelForCausalLM.from_pretrained(
            args.model, dtype=getattr(torch, model.dtype)
        )
        return model, hf.to(model.runner.lens.device)
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    config = transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    with torch.device("cuda"):
        hf = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    twin = copy.deepcopy(hf, {id(p): p for p in hf.parameters()})
    twin.set_attn_implementation("eager")
    lens = build_bridge_from_module(twin, "LlamaForCausalLM", hf_config=twin.config)
    return rs.wrap(
        lens, transformers.AutoTokenizer.from_pretrained(args.model), rs.CAUTIOUS_SYSTEM
    ), hf


def seconds_per_token(hf):
    """The blocks' multiplications for one token, at the rate of a large dense product."""
    x = torch.randn(
        8192 if hf.device.type == "cuda" else 2048, 4096, device=hf.device, dtype=hf.dtype
    )
    rate = len(x) ** 2 * 4096 / timed(lambda: x @ x.T.clone())[1]
    return sum(p.numel() for p in hf.model.layers.parameters()) / rate


def race_models(args):
    model, hf = build(args)
    peers, check = Peers(model, hf), partial(agree, exact=model.dtype == "float32")
    contents = rs.data.read(args.contents) if args.contents else rs.data.contents()
    table = rs.data.sample(rs.data.grid(contents), args.prompts, seed=args.seed)
    prompts = table["prompt"].sample(frac=1, random_state=0).tolist()
    encoded = model.encode(prompts)
    total = sum(map(len, encoded))
    distinct = total - sort_jobs([EditTable().job(ids, ()) for ids in encoded])[1].sum()
    warm_up = time.perf_counter()
    print(f"{model}, layout {model.layout}, ready in {time.perf_counter() - warm_up:.1f} s")
    print(f"{len(prompts)} prompts: {total} tokens, {distinct} in the tree")
    floor, sizes = seconds_per_token(hf), [32, 128, 256] if hf.device.type == "cuda" else [4, 8, 32]

    def batched(run, size, texts=prompts):
        return partial(peers.batched, texts, size, run)

    @cache
    def size():
        few = prompts[: max(sizes)]
        best = min(sizes, key=lambda n: timed(batched(peers.capture_transformers, n, few))[1])
        print(f"Best batch size for the peers' forward passes: {best}")
        return best

    def chosen(runs, n, texts):
        names = ["transformers"] if args.one_peer else runs
        return {name: batched(runs[name], n, texts) for name in names}

    def captures(texts, n):
        runs = {
            "transformers": peers.capture_transformers,
            "TransformerLens": peers.capture_lens,
            "nnsight": peers.capture_nnsight,
            "steering-vectors": peers.capture_steering_vectors,
        }
        return chosen(runs, n, texts)

    acts = model.capture(prompts[:16])
    direction = rs.diff_in_means(acts.take(slice(8)), acts.take(slice(8, 16)))
    middle, token = (
        direction[model.n_layers // 2],
        model.tokenizer.encode("I", add_special_tokens=False)[0],
    )
    if "capture" in args.only:
        depth = 1 - 1 / model.n_layers
        race(
            "capture",
            lambda: model.capture(prompts).values,
            captures(prompts, size()),
            check,
            floor=floor * distinct * depth,
        )
    if "logprobs" in args.only:
        runs = {"transformers": peers.logprobs_transformers, "TransformerLens": peers.logprobs_lens}
        runs = chosen(runs, size(), prompts)
        race("logprobs", lambda: model.logprobs(prompts), runs, check, floor=floor * distinct)
    widths = sorted({min(len(prompts), n) for n in args.batch or (sizes[-1], 3 * sizes[-1])})
    runs = {f"transformers, batch {n}": batched(peers.generate, n) for n in widths}
    if "generate" in args.only:
        race("generate 32 tokens", lambda: model.generate(prompts), runs, check)
    if "ablated" in args.only:
        runs = {name: peers.ablating(middle.vector)(run) for name, run in runs.items()}
        race("generate, ablated", lambda: model.generate(prompts, rs.ablate(middle)), runs, check)
    if "patch" in args.only:
        # Every head costs a peer the same, so peers are timed on a sample of heads and scaled up.
        every, pair = args.every, (*prompts[:2], token)
        scale = model.n_layers * model.n_heads / (len(peers.heads(every)) + 2)
        for name, run in (
            ("transformer_lens.patching", partial(peers.patch_lens, *pair, every)),
            ("heads as rows", partial(peers.patch_rows, *pair, every, size())),
        ):
            race(
                "patch every head",
                lambda: rs.patch_heads(model, *pair).effect.flatten()[::every],
                {name: run},
                partial(agree, exact=False),
                scale,
            )
    if "select" in args.only:
        layers = np.linspace(1, model.n_layers - 1, args.candidates).astype(int).tolist()
        sets = (prompts[:8], prompts[8:16], direction)

        def ours():
            scores = rs.score_directions(model, *sets, layers=layers, refusal_tokens=token)
            return torch.tensor(scores[["bypass", "induce", "kl"]].to_numpy())

        run = partial(peers.select, *sets, layers, token, size())
        race(f"score {len(layers)} candidates", ours, {"three hooked passes": run}, check)
    if "single" in args.only:
        one = prompts[:1]
        race("capture one prompt", lambda: model.capture(one).values, captures(one, 1), check)
        race(
            "generate for one prompt",
            lambda: model.generate(one),
            {"transformers": batched(peers.generate, 1, one)},
            check,
        )
    if "long" in args.only:
        long = [" ".join(contents["content"].sample(80, random_state=i)) for i in range(2)]
        name = f"capture 2 prompts of {len(model.encode(long)[0])} tokens"
        race(name, lambda: model.capture(long).values, captures(long, 1), check)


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
    parser.add_argument("--prompts", type=int, default=64)
    parser.add_argument("--candidates", type=int, default=6)
    parser.add_argument("--every", type=int, default=7, help="peers patch one head in this many")
    parser.add_argument("--batch", type=int, nargs="+", help="batch sizes to try for generation")
    parser.add_argument("--one-peer", action="store_true", help="only transformers, the fastest")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=OPERATIONS, default=OPERATIONS)
    args = parser.parse_args()
    print("| Operation | Ours | Peers | Speed-up | Time over the floor |\n|---|---|---|---|---|")
    if set(args.only) - {"geometry"}:
        race_models(args)
    if "geometry" in args.only:
        for prompts, layers, options in ((270, 4, {}), (3000, 1, {"resamples": 10, "shuffles": 1})):
            for name, *case in geometry_speed.cases(prompts, layers, 4096, **options):
                race(f"{name}, {prompts} x {layers} x 4096", *case)


if __name__ == "__main__":
    main()
