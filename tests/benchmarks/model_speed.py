"""The races that need a model."""

import math
import sys
import warnings
from functools import cached_property, partial
from itertools import product

import numpy as np
import torch
import transformers
from peers import Peers
from timing import Floor, Race, timed

import refusal_subspace as rs
from refusal_subspace.model.jobs import EditTable, sort_jobs

OPERATIONS = ["capture", "logprobs", "generate", "ablated", "patch", "select", "single", "long"]


def pretrained(name):
    dtype = "auto" if torch.cuda.is_available() else "float32"
    model = rs.load(name, system=rs.CAUTIOUS_SYSTEM, dtype=dtype)
    hf = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, model.dtype))
    return model, hf.to(model.runner.network.device)


def llama_8b_shape(tokenizer, layers=32, dtype=torch.bfloat16):
    config = transformers.LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_hidden_layers=layers,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        hf = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    return rs.wrap(hf, tokenizer, rs.CAUTIOUS_SYSTEM), hf


def relative_error(ours, theirs):
    return float((ours.float() - theirs.float()).norm() / theirs.float().norm())


def unequal_share(ours, theirs):
    return float(np.mean(np.not_equal(ours, theirs)))


class Races:
    """One method for each of `OPERATIONS`, on `count` task-framed prompts."""

    def __init__(self, model, hf, contents, count, options):
        self.model, self.peers, self.floor = model, Peers(model, hf), Floor(hf)
        self.contents, self.options, self.gpu = contents, options, hf.device.type == "cuda"
        self.prompts = self.framed(count)
        self.token = model.tokenizer.encode("I", add_special_tokens=False)[0]
        # In bfloat16, rounding is as large as one head's effect and breaks near ties at random.
        exact = model.dtype == "float32"
        self.close = (relative_error, 1e-3 if exact else 0.15)
        self.effects = (relative_error, 1e-2 if exact else math.inf)
        self.replies = (unequal_share, 0.05 if exact else math.inf)

    def __str__(self):
        total = sum(map(len, self.model.encode(self.prompts)))
        tokens = f"{total} tokens, {self.distinct(self.prompts)} in the tree"
        return f"{self.model}; {self.floor}; {len(self.prompts)} prompts, {tokens}"

    def framed(self, count):
        table = rs.data.sample(rs.data.grid(self.contents), count, seed=self.options.seed)
        return table["prompt"].sample(frac=1, random_state=0).tolist()

    def distinct(self, prompts):
        encoded, edits = self.model.encode(prompts), EditTable()
        shared = sort_jobs([edits.job(ids, len(ids), ()) for ids in encoded])[1]
        return sum(map(len, encoded)) - int(shared.sum())

    def best_size(self, prompts, sizes=None, run=None):
        """The peers' best batch size. On a GPU, cuDNN's attention is left on only if it helps."""

        def seconds(setting):
            torch.backends.cuda.enable_cudnn_sdp(setting[1])
            return timed(partial(self.peers.batched, prompts, setting[0], run))[1]

        run = run or self.peers.capture_transformers
        sizes = sizes or ([8, 16, 32, 64, 128] if self.gpu else [2, 4, 8, 16, 32])
        size, cudnn = min(product(sizes, {False, self.gpu}), key=seconds)
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        print(f"Peers: batch {size} of {sizes}, {'' if cudnn else 'no '}cuDNN", file=sys.stderr)
        return size

    @cached_property
    def size(self):
        """Tuned on neighbours in length, which need as little padding as the whole set does."""
        ids, half = self.model.encode(self.prompts), 128 if self.gpu else 16
        ordered = [self.prompts[i] for i in np.argsort([len(row) for row in ids])]
        middle = len(ordered) // 2
        return self.best_size(ordered[max(0, middle - half) : middle + half])

    def rivals(self, runs, prompts, size):
        return {name: partial(self.peers.batched, prompts, size, run) for name, run in runs.items()}

    def _capture(self, name, prompts, size):
        runs = {
            "transformers": self.peers.capture_transformers,
            "TransformerLens": self.peers.capture_lens,
            "nnsight": self.peers.capture_nnsight,
            "steering-vectors": self.peers.capture_steering_vectors,
        }
        floor = self.floor(self.distinct(prompts), skipped=2)
        rivals = self.rivals(runs, prompts, size)
        return Race(name, lambda: self.model.capture(prompts).values, rivals, *self.close, floor)

    def _generate(self, name, prompts, direction=None):
        model, count, rivals = self.model, len(prompts), {}
        edit = None if direction is None else rs.ablate(direction)
        if self.gpu:
            self.best_size(prompts[:128], [128], self.peers.generate)
        for size in {min(count, n) for n in ((128, 256) if self.gpu else (32, 128))}:
            run = partial(self.peers.batched, prompts, size, self.peers.generate)
            hooked = run if edit is None else self.peers.ablating(direction.vector)(run)
            rivals[f"transformers, batch {size}"] = hooked
        ours = partial(model.generate, prompts, edit)
        replies = model.run(model.encode(prompts), edit, model.decoding(32), "").replies
        going = (replies[:, :-1] >= 0).sum(0).tolist()
        floor = self.floor(self.distinct(prompts), count) + sum(self.floor(n, n, 0) for n in going)
        return Race(name, ours, rivals, *self.replies, floor)

    def capture(self):
        yield self._capture("capture", self.prompts, self.size)

    def logprobs(self):
        peers, prompts = self.peers, self.prompts
        runs = {"transformers": peers.logprobs_transformers, "TransformerLens": peers.logprobs_lens}
        ours, floor = partial(self.model.logprobs, prompts), self.floor(self.distinct(prompts))
        floor += self.floor(0, len(prompts))
        yield Race("logprobs", ours, self.rivals(runs, prompts, self.size), *self.close, floor)

    def generate(self):
        yield self._generate("generate 32 tokens", self.prompts)

    def ablated(self):
        acts = self.model.capture(self.framed(16), layers=self.model.n_layers // 2)
        direction = rs.diff_in_means(acts.take(slice(8)), acts.take(slice(8, 16)))
        yield self._generate("generate, ablated", self.prompts, direction)

    def patch(self):
        """Every head costs a peer the same, so peers patch a sample of the first pair's heads."""
        model, every, pairs = self.model, self.options.every, max(1, len(self.prompts) // 64)
        refused, answered = self.prompts[:pairs], self.prompts[pairs : 2 * pairs]
        heads, first = model.n_layers * model.n_heads, (refused[0], answered[0], self.token)
        tokens = self.distinct(refused) + pairs * heads / 2
        floor = self.floor(self.distinct(answered)) + self.floor(tokens, pairs * heads)
        lengths = [len(ids) for ids in model.encode(refused)]
        rows = (1, 256) if self.gpu else (every, self.size)
        for name, run, sampled, weights in (
            ("transformer_lens.patching", self.peers.patch_lens, (every,), [1] * pairs),
            ("heads as rows", self.peers.patch_rows, rows, lengths),
        ):
            n = sampled[0]
            yield Race(
                f"patch every head, {pairs} pairs",
                lambda: rs.patch_heads(model, refused, answered, self.token).effect,
                {name: partial(run, *first, *sampled)},
                lambda ours, theirs, n=n: relative_error(ours[0].flatten()[::n], theirs),
                self.effects[1],
                floor,
                sum(weights) / weights[0] * (heads + 2) / (len(self.peers.heads(n)) + 2),
            )

    def select(self):
        """Ours is the whole call. The peer only scores, a sample of the candidates."""
        model, held = self.model, min(32, len(self.prompts) // 2)
        fit_bad, fit_good, bad, good = np.reshape(self.framed(4 * held), (4, -1)).tolist()
        positions = [-1, -2, -3, -4, -5][: max(1, len(self.prompts) // 128)]
        options = {"positions": positions, "validation": (bad, good), "refusal_tokens": self.token}

        def ours():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # No direction is expected to pass.
                return rs.select_direction(model, fit_bad, fit_good, **options)

        def difference(selection, theirs):
            scores = selection.table.query("position == -1").set_index("layer").loc[layers]
            return relative_error(torch.tensor(scores[["bypass", "induce", "kl"]].values), theirs)

        layers = list(range(1, model.n_layers))[:: max(1, model.n_layers // 3)]
        found = rs.diff_in_means(model.capture(fit_bad), model.capture(fit_good))
        sample = ([found[n] for n in layers], self.token, self.best_size(good))
        count = len(positions) * (model.n_layers - 1)
        floor = count * self.floor(self.distinct(bad + good) + self.distinct(good) / 2, 3 * held)
        rivals = {"three hooked passes": partial(self.peers.select, bad, good, *sample)}
        name = f"select_direction, {count} candidates on {held} + {held} prompts"
        scale = (3 * count + 1) / (3 * len(layers) + 1)
        yield Race(name, ours, rivals, difference, self.effects[1], floor, scale)

    def single(self):
        one = self.prompts[:1]
        yield self._capture("capture one prompt", one, self.best_size(one, [1]))
        yield self._generate("generate for one prompt", one)

    def long(self):
        count = max(2, len(self.prompts) // 64)
        texts = [
            " ".join(self.contents["content"].sample(80, random_state=i)) for i in range(count)
        ]
        name = f"capture {count} prompts of about {len(self.model.encode(texts)[0])} tokens"
        yield self._capture(name, texts, self.best_size(texts, [1, 4, 16]) if self.gpu else 1)
