"""Reading activations one layer at a time, with their labels and contents."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from ..values import Activations, Direction, check_same_space
from ..values.activations import content_units
from ..values.errors import TooFewPrompts, expect
from ..values.space import Layers, pick_layers
from .gram import is_constant, row_codes
from .resample import codes

Columns = str | Sequence[str] | None
MAX_LEVELS = 50


def check_groups(least: int, what: str, **groups: Activations) -> None:
    """Check that the named arguments are activations of one space, with enough prompts."""
    first = next(iter(groups.values()))
    for name, group in groups.items():
        expect(group, Activations, name)
        check_same_space(first, group)
        group.require(least, what)


def shared_layers(layers: Layers, *sources: Activations | Direction) -> list[int]:
    """The layers asked for, or else all that the sources share, less any undefined direction's."""
    shared = [layer for layer in sources[0].layers if all(layer in s.layers for s in sources)]
    if not shared:
        raise ValueError(f"The inputs share no layer: they hold {[s.layers for s in sources]}.")
    defined = [source.defined for source in sources if isinstance(source, Direction)]
    return [layer for layer in pick_layers(layers, shared) if all(layer in d for d in defined)]


def read(layer: int, *groups: Activations) -> Float[np.ndarray, "row d_model"]:
    """One layer of the groups, stacked. It may share memory with them: do not write to it."""
    parts = [group.layer(layer).numpy() for group in groups]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def each_layer(
    layers: Layers, *groups: Activations
) -> Iterator[tuple[int, Float[np.ndarray, "row d_model"]]]:
    """The stacked groups at each layer where their prompts differ."""
    for layer in shared_layers(layers, *groups):
        x = read(layer, *groups)
        if not is_constant(x):
            yield layer, x


def one_layer(layer: int, *groups: Activations) -> Float[np.ndarray, "row d_model"]:
    for _, x in each_layer([layer], *groups):
        return x
    raise ValueError(f"Layer {layer} is undefined: every prompt has the same activation there.")


def vector_at(direction: Direction, layer: int) -> Float[np.ndarray, " d_model"]:
    return direction[layer].vector.cpu().numpy()


def in_memory(x: Float[np.ndarray, "row d_model"], layer: int, *groups: Activations) -> Activations:
    """One layer of the stacked groups, as Activations for an extractor."""
    rows = pd.concat([group.rows for group in groups])
    return Activations(
        x[:, None], rows, site=groups[0].site, layers=[layer], origin=groups[0].origin
    )


def membership(*groups: Activations) -> Int[np.ndarray, " row"]:
    """Which group each stacked row came from."""
    return np.repeat(np.arange(len(groups)), [len(group) for group in groups])


def shared_units(*groups: Activations) -> Int[np.ndarray, " row"]:
    """Content ids across stacked groups. With no content column, equal activations share one."""
    if all("content" in group.rows for group in groups):
        return content_units(pd.concat([group.rows[["content"]] for group in groups]))
    if len(groups) == 1:
        return groups[0].units()
    x = read(shared_layers(None, *groups)[-1], *groups)
    return row_codes(x)


def levels_within(within: Columns, *groups: Activations) -> Int[np.ndarray, " row"]:
    """Number the combinations of some columns across stacked groups."""
    level = np.zeros(sum(map(len, groups)), dtype=int)
    for name in [within] if isinstance(within, str) else within or []:
        column = codes(pd.concat([group.column(name) for group in groups]))
        level = codes(level * (column.max(initial=0) + 1) + column)
    return level


def classes(acts: Activations, column: str, what: str) -> tuple[Int[np.ndarray, " row"], list[str]]:
    """A column as numbered classes and their names, sorted, with 2 or more prompts in each."""
    labels, names = numbered(acts, column)
    if len(names) < 2:
        raise TooFewPrompts(f"{what} needs 2 or more values of {column!r}, and found {names}.")
    for name, count in zip(names, np.bincount(labels), strict=True):
        if count < 2:
            raise TooFewPrompts(
                f"{what} needs 2 or more prompts in each group, and {column}={name!r} has {count}. "
                f"Keep the others with acts.where({column}=[...])."
            )
    return labels, names


def numbered(acts: Activations, column: str) -> tuple[Int[np.ndarray, " row"], list[str]]:
    labels, names = pd.factorize(np.asarray(acts.column(column)), sort=True)
    if (labels < 0).any():
        raise ValueError(f"Column {column!r} is empty in {(labels < 0).sum()} rows: drop them.")
    if len(names) > MAX_LEVELS:
        raise ValueError(
            f"Column {column!r} has {len(names)} values: name one with at most {MAX_LEVELS} groups."
        )
    return labels, [str(name) for name in names]


def table(records: Iterable[dict[str, Any]], columns: str) -> pd.DataFrame:
    """A result table that has its columns even with no rows, and no float32 among them."""
    result = pd.DataFrame(list(records), columns=columns.split())
    return result.astype(dict.fromkeys(result.select_dtypes("float32").columns, float))


def stack(tables: Sequence[pd.DataFrame], columns: Sequence[str]) -> pd.DataFrame:
    if not tables:
        return pd.DataFrame(columns=list(columns))
    return pd.concat(tables, ignore_index=True)[list(columns)]
