"""The order in which a call's jobs run, what each costs, and where its results go."""

import zlib

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from . import checks, processes
from .jobs import Job, Request, Result, sort_jobs
from .network import Network
from .validation import check_site


def _store(result: Tensor, rows: Int[np.ndarray, " row"], values: Tensor) -> None:
    if values.is_cuda:  # By way of pinned memory, which is several times quicker to fill.
        values = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values)
    result.index_copy_(0, torch.as_tensor(rows), values.to(result))


class Plan:
    """One call.

    Attributes:
        lengths: Each job's tokens, in running order; and likewise the next two.
        shared: How many of them it shares with the job before. ``None`` without the tree.
        outputs: How many logits and captured numbers it gives.
        share: The part of that order which this process runs.
    """

    def __init__(self, network: Network, jobs: list[Job], request: Request, tree: bool) -> None:
        sizes = [(job.prompt_length, len(job.tokens)) for job in jobs]
        prompts, lengths = np.array(sizes, dtype=np.int64).reshape(-1, 2).T
        self.request, self.pads = request, tree or checks.pads(network)
        self.order = np.argsort(-lengths, kind="stable")
        self.shared: np.ndarray | None = None
        if tree:
            self.order, self.shared = sort_jobs(jobs)
        reads = check_site(network, request.site, request.layers) if request.site else []
        counts = {size: len(request.read_at(*size)) if reads else 0 for size in set(sizes)}
        self._rows = np.cumsum([0, *map(counts.__getitem__, sizes)])
        width = max((point.width for point in reads), default=0)
        logits = (lengths - prompts if request.score_reply else request.needs_logits) * 1
        outputs = np.diff(self._rows) * len(reads) * width + logits * network.d_vocab
        self.lengths, self.outputs = lengths[self.order], outputs[self.order]
        rank, self._world = processes.join()
        self.share = len(jobs) * rank // self._world, len(jobs) * (rank + 1) // self._world
        if self._world > 1:
            processes.check_same_call(zlib.crc32(b"".join(job.key for job in jobs)))
        blank = torch.zeros if self._world > 1 else torch.empty
        self._result = Result(
            blank(self._rows[-1], len(reads), width, dtype=network.embedding.dtype),
            blank(len(jobs), request.width),
            blank(len(jobs), request.new_tokens, dtype=torch.long),
        )

    def store(self, numbers: Int[np.ndarray, " job"], part: Result) -> None:
        """Put a batch's results in their places."""
        if self.request.site:
            rows = [np.arange(self._rows[i], self._rows[i + 1]) for i in numbers]
            _store(self._result.captured, np.concatenate(rows), part.captured)
        _store(self._result.scores, numbers, part.scores)
        self._result.replies[numbers] = part.replies

    def finish(self) -> Result:
        """The whole call's results, from every process."""
        if self._world > 1:
            processes.add_up(*vars(self._result).values())
        return self._result
