"""Edits that decide, for each prompt, whether to act.

The decision is made inside the pass that it affects: the edit reads the prompt at earlier layers,
and acts at later ones, from the last prompt token on. So routing needs no pass of its own, and
steered and unsteered prompts share their prefixes.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import pandas as pd
import torch
from einops import rearrange
from jaxtyping import Int
from torch import Tensor

from ..model import Model
from ..model.prompts import Prompts, as_table
from ..values import Edit, Origin
from ..values.edits import Step, Visit
from ..values.errors import expect
from .gate import Reading

FROM_LAST_TOKEN = slice(-1, None)
_CHUNK = 1024


class Router(Protocol):
    """Reads some layers and positions of a prompt, and picks a task or abstains."""

    @property
    def layers(self) -> Sequence[int]: ...
    @property
    def positions(self) -> Sequence[int]: ...
    def choose(self, reading: Reading) -> Int[Tensor, " prompt"]: ...
    def explain(self, reading: Reading) -> pd.DataFrame: ...


def read(
    model: Model, prompts: Prompts, layers: Sequence[int], positions: Sequence[int]
) -> Reading:
    """What a router sees of each prompt."""
    values = model.capture(prompts, layers=layers, positions=positions).values
    return rearrange(values, "(prompt pos) layer d -> prompt layer pos d", pos=len(positions))


class RoutedEdit(Edit):
    """An edit behind a router. ``make_steps`` is given a function from a visit to tokens' tasks."""

    router: Router

    def __init__(
        self,
        router: Router,
        make_steps: Callable[[Callable[[Visit], Tensor]], Sequence[Step]],
        origin: Origin | None,
        description: str,
        digest: str | None = None,
    ) -> None:
        key = object()

        def listen(x: Tensor, visit: Visit) -> Tensor:
            if visit.read is not None:
                visit.memory[key, visit.layer] = visit.read(router.positions).detach().cpu()
                if visit.layer == router.layers[-1]:
                    seen = [visit.memory[key, layer] for layer in router.layers]
                    visit.memory[key] = router.choose(torch.stack(seen, dim=1)).to(x.device)
            return x

        def task_of(visit: Visit) -> Tensor:
            return visit.memory[key].to(visit.prompt.device)[visit.prompt]

        listening = Step("resid_pre", tuple(router.layers), listen, -1, origin, same_chat=True)
        super().__init__((listening, *make_steps(task_of)), description, digest)
        vars(self)["router"] = router

    def route(self, model: Model, prompts: Prompts) -> pd.DataFrame:
        """For each prompt: whether it is ``steered``, the ``task`` detected, and the ``reason``."""
        expect(model, Model, "model")
        self.check(model)
        table, router = as_table(prompts), self.router
        model.encode(table)  # So that an error names the row of the whole table.
        parts = [
            router.explain(read(model, table[at : at + _CHUNK], router.layers, router.positions))
            for at in range(0, max(len(table), 1), _CHUNK)
        ]
        routes = pd.concat(parts, ignore_index=True).assign(prompt=table["prompt"])
        return routes.set_axis(prompts.index) if isinstance(prompts, pd.DataFrame) else routes
