"""Where a vector lives: which model, which site, which layer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Protocol

from .errors import choose
from .records import Record

SITES = ("resid_pre", "resid_post", "input_norm", "attn_out", "mlp_out", "mlp_neurons")
#: Edits may also act on the heads' outputs, flattened to ``[token, head * d_head]``.
HOOK_SITES = (*SITES, "z")
#: Stands for every place at which a block writes to the residual stream, however many there are.
WRITES = "writes"

Layers = int | Iterable[int] | None


@dataclass(frozen=True)
class Origin(Record):
    """The model and settings that produced a value.

    Attributes:
        model: Hub name or folder name.
        fingerprint: A digest of the weights that is the same in every dtype.
        chat_text: The exact text around a user's prompt, system prompt and date included.
        massive: The coordinates of the stream, two at most, that are hundreds of times the size of
            the rest. ``ablate`` can spare them.
    """

    model: str
    fingerprint: str
    revision: str | None = None
    dtype: str | None = None
    system: str | None = None
    chat_text: str | None = field(default=None, repr=False)
    massive: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "massive", tuple(self.massive))  # JSON has only lists.


class Placed(Protocol):
    """Anything that lives at one site of one model."""

    @property
    def site(self) -> str: ...
    @property
    def origin(self) -> Origin | None: ...
    @property
    def d_model(self) -> int: ...


def check_same_model(a: Origin | None, b: Origin | None) -> None:
    """Values of unknown origin pass: their owner vouches for them."""
    if a and b and a.fingerprint != b.fingerprint:
        raise ValueError(
            f"These come from different models: {a.model} (weights {a.fingerprint}) and "
            f"{b.model} (weights {b.fingerprint}). Fit again on this model, or, if they share a "
            "basis, convert the direction or edit with `.moved(origin=model.origin)`."
        )


def check_same_space(a: Placed, b: Placed) -> None:
    """Raise unless two values share a model, a site and a width."""
    check_same_model(a.origin, b.origin)
    if a.site != b.site:
        raise ValueError(
            f"These come from different sites, {a.site} and {b.site}. Capture both at one site, "
            "or convert with `direction.moved(site=...)`."
        )
    if a.d_model != b.d_model:
        raise ValueError(f"These have different widths, {a.d_model} and {b.d_model}.")


def as_layers(layers: int | Iterable[int]) -> tuple[int, ...]:
    """One layer or several, as distinct plain integers."""
    listed: list[Any] = list(layers) if isinstance(layers, Iterable) else [layers]
    if not all(isinstance(layer, Integral) for layer in listed):
        raise TypeError(f"Layers are whole numbers, such as 11 or [10, 12], not {layers!r}.")
    return tuple(dict.fromkeys(map(int, listed)))


def pick_layers(layers: Layers, available: Sequence[int]) -> tuple[int, ...]:
    """The layers asked for, each checked against ``available``. ``None`` means all."""
    if layers is None:
        return tuple(available)
    return tuple(choose(layer, available, "layer") for layer in as_layers(layers))
