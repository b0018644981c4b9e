"""The one runner: picks a layout, cuts the work by a token budget and gathers results in order."""

import gc
import sys
import zlib
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from tqdm.auto import tqdm

from ..values.edits import Step
from ..values.storage import is_main_process
from . import processes
from .batch import Batch, NonFinite, Request, Result
from .layouts import Layout, PaddedLayout, TreeLayout
from .lens import Lens
from .packing import EditTable, Job, sort_jobs
from .replay import Recorder
from .shadow import Shadow, Unsupported

LAYOUTS = ("auto", "tree", "padded")
_CPU_CACHE_BYTES = 800 * 2**20
#: For each token of the budget, a batch may hold this many logits and captured numbers.
_OUTPUTS_PER_TOKEN = 2**14

Prompt = tuple[Int[np.ndarray, " pos"], tuple[Step, ...]]


def _out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
        phrase in str(error) for phrase in phrases
    )


def _store(result: Tensor, rows: Int[np.ndarray, " row"], values: Tensor) -> None:
    if values.is_cuda:  # By way of pinned memory, which is several times quicker to fill.
        values = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values)
    result.index_copy_(0, torch.as_tensor(rows), values.to(result))


class Runner:
    """Runs prompts, each under its own edit.

    Attributes:
        budget: The most prompt tokens in one pass. It halves when memory runs out.
    """

    def __init__(self, lens: Lens, layout: str) -> None:
        self.lens, self.layout = lens, layout
        self.budget = self._full_budget = 32768 if lens.device.type == "cuda" else 1536
        self._unsupported: str | None = None
        self._shadow: Shadow | None = None
        self._checked = -1
        self._recorders = cache(Recorder)

    @property
    def why_padded(self) -> str | None:
        """Why this model cannot take the tree, once that is known."""
        return "it carries hooks" if self.lens.has_user_hooks() else self._unsupported

    def shadow(self) -> Shadow | None:
        """The shadow model, if the next call may use the tree."""
        if self.lens.has_user_hooks() or self.layout == "padded":
            return None
        if self._checked != self.lens.generation:
            try:
                self._shadow, self._unsupported = self._confirmed(Shadow(self.lens)), None
            except Exception as error:  # Whatever an unknown architecture makes of the tree.
                if _out_of_memory(error):
                    raise
                self._shadow, self._unsupported = None, str(error)
            self._checked = self.lens.generation
        if self._shadow:
            self._shadow.refresh()
        elif self.layout == "tree":
            raise ValueError(f"This model cannot take the prefix tree: {self._unsupported}.")
        return self._shadow

    def _confirmed(self, shadow: Shadow) -> Shadow:
        """Check on a small branching batch that the tree reproduces a plain forward pass."""
        cfg, edits = self.lens.cfg, EditTable()
        sites = ("resid_pre", "attn_out", "mlp_out", "z")
        edited = [
            tuple(Step(site, (layer,), lambda x, _: x.add_(x.flip(-1) / 2)) for site in sites)
            for layer in (cfg.n_layers // 2, cfg.n_layers - 1)
        ]
        a, b = np.array([[3, 11, 7, 5, 13], [3, 11, 17, 2, 19]]) % cfg.d_vocab
        jobs = [edits.job(*job) for job in ((a, ()), (b, ()), (b, edited[0]), (b, edited[1]))]
        request = Request(("resid_post",), (cfg.n_layers - 1,), readout=lambda x, _: x.float())
        try:
            plain = self._batch(None, jobs, np.arange(len(jobs)), edits, request)
            shadow.refresh()
            tree = self._batch(shadow, jobs, np.arange(len(jobs)), edits, request)
        except (ValueError, NonFinite) as error:
            raise Unsupported(str(error) or "its outputs are not finite") from error
        tolerance = 1e-3 if self.lens.embedding.element_size() > 2 else 0.1
        for ours, theirs in ((tree.scores, plain.scores), (tree.captured, plain.captured)):
            if not (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm():
                raise Unsupported("the tree does not reproduce its forward pass")
        return shadow

    def _batch(
        self,
        shadow: Shadow | None,
        jobs: Sequence[Job],
        numbers: Int[np.ndarray, " job"],
        edits: EditTable,
        request: Request,
    ) -> Result:
        n_layers, members = self.lens.cfg.n_layers, [jobs[i] for i in numbers]
        device = self.lens.device
        layout: Layout
        if shadow is None:
            layout = PaddedLayout(self.lens, members, request.new_tokens)
        else:
            starts = edits.first_layers(n_layers)
            recorder = self._recorder(edits) if request.new_tokens else None
            layout = TreeLayout(shadow, device, members, starts, request.new_tokens, recorder)
        whole_pass = shadow is None and self.lens.has_user_hooks()
        with torch.set_grad_enabled(request.gradients):
            return Batch(layout, edits, request, numbers, n_layers, device, whole_pass).run()

    def _recorder(self, edits: EditTable) -> Recorder | None:
        """Decoding can be recorded on one GPU, where Python does nothing else along the way."""
        device = self.lens.device
        if device.type == "cuda" and edits.pure_replies and self.lens.devices == {device}:
            return self._recorders(device)
        return None

    def _cache_slots(self) -> float:
        """How many tokens' keys and values may be cached at once."""
        cfg, embedding = self.lens.cfg, self.lens.embedding
        heads = getattr(cfg, "n_key_value_heads", None) or cfg.n_heads
        room: float = _CPU_CACHE_BYTES
        if embedding.is_cuda:
            spare = torch.cuda.memory_reserved(embedding.device)
            spare -= torch.cuda.memory_allocated(embedding.device)
            room = (torch.cuda.mem_get_info(embedding.device)[0] + spare) / 3
        size = 2 * cfg.n_layers * max(heads * cfg.d_head, 1) * embedding.element_size()
        return room / size * self.budget / self._full_budget

    def _how_many(
        self, lengths: np.ndarray, outputs: np.ndarray, shared: np.ndarray | None, request: Request
    ) -> int:
        """How many of the next jobs fit the budget. ``shared`` is ``None`` for padding."""
        lengths = lengths[: self.budget]
        count = np.arange(1, len(lengths) + 1)
        if shared is None:
            tokens = count * np.maximum.accumulate(lengths)
        else:
            tokens = np.cumsum(lengths - shared[: len(lengths)]) + shared[0]
        fits = tokens <= self.budget * request.room
        fits &= outputs[: len(lengths)].cumsum() <= self.budget * request.room * _OUTPUTS_PER_TOKEN
        if request.new_tokens > 1:
            fits &= tokens + count * request.new_tokens <= self._cache_slots()
        # Some rotary schemes rescale a whole pass once any position is past the trained length.
        config = getattr(self.lens.hf, "config", None)
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":
            long = lengths + request.new_tokens > rope["original_max_position_embeddings"]
            fits &= np.cumsum(long) == 0
        return max(1, int(fits.sum()))

    def run(self, prompts: Sequence[Prompt], request: Request, what: str) -> Result:
        """Run every prompt. Captured rows are in the order of prompts, then of positions."""
        shadow, edits, cfg = self.shadow(), EditTable(request.new_tokens), self.lens.cfg
        jobs = [edits.job(*prompt) for prompt in prompts]
        lengths = np.array([len(job.tokens) for job in jobs], dtype=np.int64)
        order, shared = sort_jobs(jobs) if shadow else (np.argsort(-lengths, kind="stable"), None)
        counts = {n: len(request.read_at(n)) * bool(request.sites) for n in set(lengths.tolist())}
        rows = np.cumsum([0, *(counts[n] for n in lengths.tolist())])
        d = cfg.n_heads * cfg.d_head if request.sites == ("z",) else cfg.d_model
        shape = (len(request.sites), rows[-1], len(request.layers), d)
        rank, world = processes.join()
        blank = torch.zeros if world > 1 else torch.empty
        result = Result(
            blank(shape, dtype=self.lens.embedding.dtype),
            blank(len(jobs), request.width),
            blank(len(jobs), request.new_tokens, dtype=torch.long),
        )
        if world > 1:
            processes.check_same_call(zlib.crc32(b"".join(job.key for job in jobs)))
        at, end = len(jobs) * rank // world, len(jobs) * (rank + 1) // world
        logits = cfg.d_vocab if request.readout or request.new_tokens else 0
        outputs = (np.diff(rows) * len(request.sites) * len(request.layers) * d + logits)[order]
        lengths = lengths[order]
        shown = is_main_process() and (sys.stderr.isatty() or "ipykernel" in sys.modules)
        with tqdm(total=end - at, desc=what, delay=2, leave=False, disable=not shown) as bar:
            while at < end:
                sharing = None if shared is None else shared[at:]
                n = self._how_many(lengths[at:end], outputs[at:], sharing, request)
                numbers = order[at : at + n]
                part = self._attempt(shadow, jobs, numbers, edits, request)
                if part is None:
                    continue
                if request.sites:
                    into = np.concatenate([np.arange(rows[i], rows[i + 1]) for i in numbers])
                    for site, values in zip(result.captured, part.captured, strict=True):
                        _store(site, into, values)
                _store(result.scores, numbers, part.scores)
                result.replies[numbers] = part.replies
                at += n
                bar.update(n)
        if world > 1:
            processes.add_up(result.captured, result.scores, result.replies)
        return result

    def _attempt(
        self,
        shadow: Shadow | None,
        jobs: Sequence[Job],
        numbers: Int[np.ndarray, " job"],
        edits: EditTable,
        request: Request,
    ) -> Result | None:
        """Run a batch; or, if memory runs out, shrink the budget and return ``None``."""
        try:
            part = self._batch(shadow, jobs, numbers, edits, request)
        except NonFinite:
            every = tuple(range(self.lens.cfg.n_layers))
            search = Request(("resid_post",), every)
            self._check_finite(self._batch(shadow, jobs, numbers, edits, search), every)
            raise self._overflow(f"the logits after layer {every[-1]}") from None
        except (RuntimeError, MemoryError) as error:
            if not _out_of_memory(error) or len(numbers) == 1:
                raise
        else:
            self._check_finite(part, request.layers)
            return part
        self.budget = max(1, self.budget // 2)
        self._recorders.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        return None

    def _check_finite(self, part: Result, layers: Sequence[int]) -> None:
        if part.captured.numel() and not part.captured.sum(dtype=torch.float32).isfinite():
            bad = [n for i, n in enumerate(layers) if not part.captured[:, :, i].isfinite().all()]
            if bad:
                raise self._overflow(f"layer {min(bad)}")

    def _overflow(self, where: str) -> FloatingPointError:
        return FloatingPointError(
            f"NaN or infinite values in {where}, in {self.lens.embedding.dtype}. Load the model "
            "with dtype='bfloat16' or 'float32', or weaken the edit."
        )
