"""The one runner: picks a layout, cuts the work by a token budget and gathers results in order."""

import gc
import sys
import warnings
from collections.abc import Sequence
from contextvars import copy_context
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from ..values.storage import is_main_process
from . import checks
from .batch import Batch, Layout, NonFinite, Unsupported
from .jobs import EditTable, Input, Job, Request, Result
from .network import Network
from .padded import PaddedLayout, trained_length
from .plan import Plan
from .validation import check_steps

LAYOUTS = ("auto", "tree", "padded")
_CPU_CACHE_BYTES = 800 * 2**20
#: For each token of the budget, a batch may hold this many logits and captured numbers.
_OUTPUTS_PER_TOKEN = 2**14


class Runner:
    """Runs prompts, each under its own edit.

    Attributes:
        budget: The most prompt tokens in one pass. It halves when memory runs out.
    """

    def __init__(self, network: Network, layout: str) -> None:
        self.network, self.layout = network, layout
        self.budget = self._full_budget = 32768 if network.device.type == "cuda" else 1536
        self._recorders: dict[torch.device, Any] = {}
        # glibc hands back to the system every freed block larger than any that it has freed before,
        # up to 32 MB. Freeing one now saves paging each layer's activations in afresh.
        torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")

    @property
    def why_padded(self) -> str | None:
        """Why the next call will be padded; ``None`` if it will take the tree."""
        with self.network.lock:
            network = self.network.refresh()
            if network.customised or network.hf is None or self.layout == "padded":
                asked = "it is a HookedTransformer" if network.hf is None else "that was asked for"
                return network.customised or asked
            if network.findings.tree is None:
                network.findings.tree = checks.tree(network)
            reason = network.findings.tree
        if reason and self.layout == "tree":
            raise ValueError(f"This model cannot take the prefix tree: {reason}.")
        if reason and reason not in network.told:
            network.told.add(reason)
            warnings.warn(
                f"This model runs in padded batches, not as a prefix tree: {reason}. The results "
                "are the same, but slower. Pass layout='padded' to choose that yourself.",
                stacklevel=2,
            )
        return reason or None

    def run(self, inputs: Sequence[Input], request: Request, what: str) -> Result:
        """Run every input. Captured rows are in the order of inputs, then of positions."""
        with self.network.lock:
            tree, network, edits = not self.why_padded, self.network, EditTable(request.new_tokens)
            # An edit that this thread has applied to the model counts, and is run as ours are.
            applied = tuple(s for block in network.open_edits if block.is_mine for s in block.steps)
            jobs = [edits.job(tokens, n, applied + steps) for tokens, n, steps in inputs]
            check_steps(network, {step for steps in edits.steps for step in steps})
            plan = Plan(network, jobs, request, tree)
            shown = is_main_process() and (sys.stderr.isatty() or "ipykernel" in sys.modules)
            at, end = plan.share
            with tqdm(total=end - at, desc=what, delay=2, leave=False, disable=not shown) as bar:
                while at < end:
                    numbers = plan.order[at : at + self._how_many(plan, slice(at, end))]
                    try:
                        batch = self._batch(jobs, numbers, edits, request, tree)
                        part = copy_context().run(batch.run)
                    except Unsupported as error:  # A setting has changed since the check.
                        network.findings.tree = str(error)
                        return self.run(inputs, request, what)
                    except NonFinite:
                        raise self._overflow(jobs, numbers, edits, tree) from None
                    except (RuntimeError, MemoryError) as error:
                        if not checks.out_of_memory(error) or len(numbers) == 1:
                            raise
                        part = None
                    batch = None  # Frees its cache.
                    if part is None:
                        self._shrink()
                        continue
                    self._check_finite(part, request.layers)
                    plan.store(numbers, part)
                    at += len(numbers)
                    bar.update(len(numbers))
            return plan.finish()

    def _batch(
        self, jobs: list[Job], numbers: np.ndarray, edits: EditTable, request: Request, tree: bool
    ) -> Any:
        network, members, new = self.network, [jobs[i] for i in numbers], request.new_tokens
        layout: Layout
        if tree and len(members[0].tokens) + new <= trained_length(network):
            from .tree import TreeLayout

            layout = TreeLayout(network, members, edits, new, self._recorders)
        else:
            layout = PaddedLayout(network, members, new)
        reads = network.family.points(request.site, request.layers) if request.site else []
        return Batch(network, layout, members, numbers, edits, request, reads)

    def _cache_slots(self) -> float:
        """How many tokens' keys and values may be cached at once."""
        family, embedding = self.network.family, self.network.embedding
        room: float = _CPU_CACHE_BYTES
        if embedding.is_cuda:
            spare = torch.cuda.memory_reserved(embedding.device)
            spare -= torch.cuda.memory_allocated(embedding.device)
            room = (torch.cuda.mem_get_info(embedding.device)[0] + spare) / 3
        width = sum(layer.sites["z"].width for layer in family.layers if "z" in layer.sites)
        if shared_heads := getattr(self.network.config, "num_key_value_heads", None):
            width = width * shared_heads // family.n_heads
        return room / max(2 * width * embedding.element_size(), 1) * self.budget / self._full_budget

    def _how_many(self, plan: Plan, left: slice) -> int:
        """How many of the next jobs fit the budget."""
        left = slice(left.start, min(left.stop, left.start + self.budget))
        request, lengths = plan.request, plan.lengths[left]
        count, budget = np.arange(1, len(lengths) + 1), self.budget * request.budget_share
        if plan.shared is None:
            tokens = count * np.maximum.accumulate(lengths)
        else:
            tokens = np.cumsum(lengths - plan.shared[left]) + plan.shared[left.start]
        fits = (tokens <= budget) & (plan.outputs[left].cumsum() <= budget * _OUTPUTS_PER_TOKEN)
        if request.new_tokens > 1:
            fits &= tokens + count * request.new_tokens <= self._cache_slots()
        # Past these lengths, a prompt's results would depend on the longest in its batch.
        alone = min(
            trained_length(self.network), getattr(self.network.config, "floor_scale", np.inf) - 1
        )
        fits &= np.cumsum(lengths + request.new_tokens > alone) == 0
        if not plan.pads:
            fits &= lengths == lengths[0]
        return max(1, int(fits.sum()))

    def _shrink(self) -> None:
        self.budget = max(1, self.budget // 2)
        self._recorders.clear()
        gc.collect()
        torch.cuda.empty_cache()

    def _check_finite(self, part: Result, layers: Sequence[int]) -> None:
        if part.captured.numel() and not part.captured.sum(dtype=torch.float32).isfinite():
            bad = [n for i, n in enumerate(layers) if not part.captured[:, i].isfinite().all()]
            if bad:
                raise self._not_finite(f"layer {min(bad)}")

    def _overflow(
        self, jobs: list[Job], numbers: np.ndarray, edits: EditTable, tree: bool
    ) -> FloatingPointError:
        """Find the first layer that is not finite."""
        every = tuple(range(len(self.network.family.layers)))
        batch = self._batch(jobs, numbers, edits, Request("resid_post", every), tree)
        self._check_finite(copy_context().run(batch.run), every)
        return self._not_finite(f"the logits after layer {every[-1]}")

    def _not_finite(self, where: str) -> FloatingPointError:
        return FloatingPointError(
            f"NaN or infinite values in {where}, in {self.network.embedding.dtype}. Load the model "
            "with dtype='bfloat16' or 'float32', or weaken the edit."
        )
