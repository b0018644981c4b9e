"""Share a call among the processes of ``torchrun`` or ``accelerate launch``.

Every process makes the same call, fills in its own share of a zeroed result, and the results are
summed. Only tensors travel, over gloo, which raises as soon as a peer's connection closes.
"""

import os
from datetime import timedelta

import torch
from torch import Tensor, distributed

_group: list[distributed.ProcessGroup] = []


def join() -> tuple[int, int]:
    """This process's rank and the number of processes, connecting them on first use."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return 0, 1
    if not _group:
        patience = timedelta(hours=24)  # A slow share is not a dead one.
        if not distributed.is_initialized():
            distributed.init_process_group("gloo", timeout=patience)
        _group.append(distributed.new_group(backend="gloo", timeout=patience))
    return distributed.get_rank(), distributed.get_world_size()


def check_same_call(checksum: int) -> None:
    """Processes that were given different prompts would get each other's results."""
    bounds = torch.tensor([checksum, -checksum])
    distributed.all_reduce(bounds, distributed.ReduceOp.MAX, group=_group[0])
    if bounds.sum() != 0:
        raise RuntimeError(
            "The processes were given different prompts. Pass all of the prompts in every "
            "process: the library shares them out."
        )


def add_up(*results: Tensor) -> None:
    """Sum each tensor over the processes, in place."""
    for result in results:
        if result.numel():
            distributed.all_reduce(result, group=_group[0])
