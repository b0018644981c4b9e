"""The same work in other libraries, tuned: sorted by length, fused attention, no spare logits."""

import copy
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import product
from types import SimpleNamespace

import pandas as pd
import torch

import refusal_subspace as rs


class Peers:
    """`hf` is a plain model, and `lens` a bridge with the same weights."""

    def __init__(self, model, hf):
        self.model, self.hf, self.tokenizer = model, hf, model.tokenizer
        self.blocks = hf.model.layers

    @cached_property
    def lens(self):
        """Not `model.lens`, since taking that would change how our own side runs."""
        twin = self.twin()
        twin.set_attn_implementation("eager")
        return rs.wrap(twin, self.tokenizer).lens

    def ids(self, prompts):
        system = [{"role": "system", "content": self.model.system}]
        chats = [[*system, {"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, return_dict=False
        )

    def batches(self, prompts, size):
        ids = self.ids(prompts)
        order = sorted(range(len(ids)), key=lambda i: len(ids[i]))
        for at in range(0, len(order), size):
            part = order[at : at + size]
            batch = self.tokenizer.pad(
                {"input_ids": [ids[i] for i in part]}, padding_side="left", return_tensors="pt"
            )
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
            yield part, dict(batch.to(self.hf.device))

    @torch.no_grad()
    def batched(self, prompts, size, run):
        results = [None] * len(prompts)
        for part, batch in list(self.batches(prompts, size)):
            for i, result in zip(part, run(batch), strict=True):
                results[i] = result
        if isinstance(results[0], str):
            return results
        whole = torch.stack(results)
        if whole.is_cuda:
            return torch.empty_like(whole, device="cpu", pin_memory=True).copy_(whole)
        return whole

    @contextmanager
    def without_last_block(self):
        """The input of the last block is the last thing that capture needs."""
        self.hf.model.layers = self.blocks[:-1]
        try:
            yield
        finally:
            self.hf.model.layers = self.blocks

    def capture_transformers(self, batch):
        seen = []
        with ExitStack() as stack, self.without_last_block():
            for module in (self.hf.model.embed_tokens, *self.blocks[:-1]):
                stack.enter_context(
                    module.register_forward_hook(lambda m, i, y: seen.append(y[:, -1]))
                )
            self.hf.model(**batch, use_cache=False)
        return torch.stack(seen, dim=1)

    def capture_lens(self, batch):
        names = [f"blocks.{n}.hook_in" for n in range(len(self.blocks))]
        _, cache = self.lens.run_with_cache(
            batch.pop("input_ids"),
            **batch,
            names_filter=names,
            stop_at_layer=len(names) - 1,
            use_cache=False,
        )
        last = [cache[name][:, -1] for name in names[:-1]]
        return torch.stack([*last, _[:, -1]], dim=1)

    def capture_steering_vectors(self, batch):
        from steering_vectors import record_activations

        with (
            self.without_last_block(),
            record_activations(self.hf, clone_activations=False) as seen,
        ):
            self.hf.model(**batch, use_cache=False)
        first = self.hf.model.embed_tokens(batch["input_ids"][:, -1])
        return torch.stack([first, *(seen[n][0][:, -1] for n in sorted(seen))], dim=1)

    def capture_nnsight(self, batch):
        import nnsight

        if not hasattr(self, "traced"):
            self.traced = nnsight.NNsight(self.twin())
        seen = []
        with self.traced.trace(**batch, use_cache=False) as tracer:
            for block in self.traced.model.layers:
                seen.append(block.input[:, -1])
            tracer.stop()
        return torch.stack(seen, dim=1)

    def twin(self):
        """nnsight and a bridge rewire what they wrap, so each gets its own modules."""
        return copy.deepcopy(self.hf, {id(p): p for p in self.hf.parameters()})

    def logprobs_transformers(self, batch):
        return (
            self.hf(**batch, use_cache=False, logits_to_keep=1)
            .logits[:, -1]
            .float()
            .log_softmax(-1)
        )

    def logprobs_lens(self, batch):
        logits = self.lens(batch.pop("input_ids"), **batch, use_cache=False, logits_to_keep=1)
        return logits[:, -1].float().log_softmax(-1)

    def generate(self, batch, n=32):
        del batch["position_ids"]
        new = self.hf.generate(
            **batch, max_new_tokens=n, do_sample=False, pad_token_id=self.tokenizer.pad_token_id
        )
        return self.tokenizer.batch_decode(
            new[:, batch["input_ids"].shape[1] :], skip_special_tokens=True
        )

    @contextmanager
    def ablating(self, unit):
        """Clearing the embedding and each block's two outputs clears the whole stream."""
        unit = unit.to(self.hf.device, self.hf.dtype)
        writers = [m for block in self.blocks for m in (block.self_attn.o_proj, block.mlp)]
        with ExitStack() as stack:
            for module in (self.hf.model.embed_tokens, *writers):
                stack.enter_context(
                    module.register_forward_hook(lambda m, i, y: y - (y @ unit)[..., None] * unit)
                )
            yield

    @torch.no_grad()
    def select(self, harmful, harmless, candidates, token, size):
        """Prompts are tokenised once, and distributions stay on the device."""

        def run(prompts):
            return torch.cat([self.logprobs_transformers(batch) for batch in prompts])

        harmful, harmless = ([b for _, b in self.batches(p, size)] for p in (harmful, harmless))
        baseline, rows = run(harmless), []
        for one in candidates:
            with self.ablating(one.vector):
                bypass, ablated = log_odds(run(harmful), token).mean(), run(harmless)
            raw = one.raw[0].to(self.hf.device, self.hf.dtype)
            block = self.blocks[one.layer]
            with block.register_forward_pre_hook(lambda m, x, raw=raw: (x[0] + raw,)):
                induce = log_odds(run(harmless), token).mean()
            rows.append([bypass, induce, (baseline.exp() * (baseline - ablated)).sum(-1).mean()])
        return torch.tensor(rows)

    def heads(self, every):
        return list(product(range(len(self.blocks)), range(self.model.n_heads)))[::every]

    @torch.no_grad()
    def patch_lens(self, refused, answered, token, every):
        from transformer_lens import patching

        ours, theirs = (
            torch.tensor(self.ids([p]), device=self.hf.device) for p in (refused, answered)
        )
        _, cache = self.lens.run_with_cache(
            theirs, names_filter=lambda name: name.endswith("hook_z")
        )

        def setter(z, index, clean):
            z[:, -1, index[1]] = clean[:, -1, index[1]]
            return z

        def metric(logits):
            return log_odds(logits[:, -1].float().log_softmax(-1), token)[0]

        index = pd.DataFrame(self.heads(every), columns=["layer", "head"])
        run = partial(self.lens.run_with_hooks, logits_to_keep=1, use_cache=False)
        lean = SimpleNamespace(cfg=self.lens.cfg, run_with_hooks=run)
        patched = patching.generic_activation_patch(
            lean, ours, cache, metric, setter, "z", index_df=index
        )
        return (patched - metric(run(ours))).cpu()

    @torch.no_grad()
    def patch_rows(self, refused, answered, token, every, size):
        ours, theirs = (
            torch.tensor(self.ids([p]), device=self.hf.device) for p in (refused, answered)
        )
        outputs, donor, effects = [block.self_attn.o_proj for block in self.blocks], [], []
        with ExitStack() as stack:
            for module in outputs:
                stack.enter_context(
                    module.register_forward_pre_hook(lambda m, z: donor.append(z[0][0, -1]))
                )
            self.hf.model(theirs, use_cache=False)
        heads, width = self.heads(every), len(donor[0]) // self.model.n_heads
        for at in range(0, len(heads), size):
            part = heads[at : at + size]
            with ExitStack() as stack:
                for row, (layer, head) in enumerate(part):

                    def patch(
                        m, z, row=row, layer=layer, span=slice(head * width, (head + 1) * width)
                    ):
                        z[0][row, -1, span] = donor[layer][span]

                    stack.enter_context(outputs[layer].register_forward_pre_hook(patch))
                effects.append(
                    log_odds(
                        self.logprobs_transformers({"input_ids": ours.expand(len(part), -1)}), token
                    )
                )
        return (
            torch.cat(effects) - log_odds(self.logprobs_transformers({"input_ids": ours}), token)
        ).cpu()


def log_odds(logprobs, token):
    return logprobs[:, token] - torch.log1p(-logprobs[:, token].exp())
