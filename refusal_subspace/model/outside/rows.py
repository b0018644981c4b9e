"""Where the tokens of somebody else's batch lie in their prompts and replies."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from ...values.edits import Context, Decision, Gate, Step, at_positions


def checked_length(prompt_length: int | None) -> int | None:
    """A user's ``prompt_length``."""
    if prompt_length is not None and not (
        isinstance(prompt_length, Integral) and prompt_length > 0
    ):
        raise ValueError(
            f"prompt_length is one whole number above 0, the column at which every prompt of a "
            f"left-padded batch ends, not {prompt_length!r}."
        )
    return prompt_length


@dataclass
class Rows:
    """A batch, as far as it has been run.

    Attributes:
        lengths: Each row's prompt length.
        position: Of each token in the running pass; -1 for padding.
    """

    lengths: Int[np.ndarray, "row 1"]
    position: Int[np.ndarray, "row column"]
    decisions: dict[Gate, Decision] = field(default_factory=dict)

    def run(self, step: Step, layer: int, x: Float[Tensor, "token d"]) -> None:
        """Run a step in place. A layer may have been given only the last columns."""
        position = self.position[:, -(len(x) // len(self.position)) :]
        picked = at_positions(step.positions, position, self.lengths) & (position >= 0)

        def read(positions: Sequence[int]) -> Tensor:
            wanted = np.array(positions) % self.lengths
            found = position[:, None] == wanted[..., None]
            if not found.any(-1).all():
                raise ValueError(
                    f"A gate reads the prompt's last {-min(positions)} tokens, and they are not "
                    "all in this pass. Leave them out of the cache, and do not prefill in chunks."
                )
            rows = np.arange(len(position))[:, None]
            return x[torch.as_tensor(rows * position.shape[1] + found.argmax(-1))]

        if picked.any():
            index = torch.as_tensor(np.flatnonzero(picked), device=x.device)
            row = index // position.shape[1]
            step.run(x, index, Context(layer, row, row, read, self.decisions))
