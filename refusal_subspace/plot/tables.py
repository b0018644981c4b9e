"""What each plot needs of its table, and the error for a table that another call made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..values.errors import choose

_BAND = "score low high"
_EFFECTS = "over_refusal_removed harmful_refusal_kept"
_COLUMNS = {
    "project": "layer score",
    "projection_gap": f"layer gap gap_low gap_high {_BAND} null_high",
    "pca_map": "element layer x y x0 y0 prompt task group explained_x explained_y",
    "centroid_distances": f"layer a b {_BAND} null_high",
    "behaviour_distances": f"layer series {_BAND} null_high",
    "silhouette": f"layer series {_BAND} null_high n",
    "cosine": "layer score",
    "contrast_cosine": f"layer {_BAND} naive ceiling null_high",
    "task_cosines": f"layer group a b {_BAND} naive ceiling null_high",
    "layer_cosine": "layer score",
    "direction_norms": f"layer {_BAND} null_high",
    "dimensionality": f"layer series centre {_BAND} pc1 pc1_low pc1_high",
    "explained_variance": "layer series centre component share cumulative low high",
    "principal_angles": "component degrees null",
    "probe": f"layer series {_BAND} null_high words n",
    "recovery_diagnostics": f"layer eigengap {_BAND}",
    "auroc": f"layer series {_BAND} null_high",
    "roc": "series fpr tpr",
    "isomap_agreement": "layer coordinate projection pearson",
    "curvature": f"layer geodesic euclidean {_BAND} null_high",
    "sweep_size": f"series size metric {_BAND}",
    "sweep_imbalance": f"series share metric {_BAND}",
    "refusal_rates": f"n refused {_BAND}",
    "compare": f"edit {_EFFECTS}",
    "tradeoff": f"strength budget {_EFFECTS}",
    "steer_by_layer": f"edit layers n_layers {_EFFECTS}",
    "heads": f"method task layer head {_BAND}",
    "patch_layers": f"layer series {_BAND} n",
    "flip_rates": f"task layer head flips n {_BAND}",
    "score_directions": "series position layer cosine kl bypass_rate induce_rate",
    "selection": "series position layer kl bypass passed reason front selected",
    "side_by_side": f"study claim {_BAND} verdict why",
}
COLUMNS = {plot: set(columns.split()) for plot, columns in _COLUMNS.items()}
_CALLS = {"heads": "patch_heads(...).table()", "selection": "select_direction(...).table"}
# Columns that say nothing about which call made a table.
_COMMON = {"series", "low", "high", "null_high", "n"}


def read(table: Any, plot: str) -> pd.DataFrame:
    """The table for ``plot``, with a named index turned into columns."""
    wanted = f"plot.{plot} draws the table from rs.{_CALLS.get(plot, f'{plot}(...)')}"
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{wanted}, but got a {type(table).__name__}.")
    table = flat(table)
    needed, present = COLUMNS[plot], set(table.columns)
    if missing := needed - present:
        raise ValueError(f"{wanted}; this one lacks the columns {sorted(missing)}.")
    for other, columns in sorted(COLUMNS.items(), key=lambda item: -len(item[1])):
        if needed < columns <= present and columns - needed - _COMMON:
            raise ValueError(f"{wanted}; this one looks like a table for rs.plot.{other}.")
    if table.empty:
        raise ValueError(f"{wanted}, and this one has no rows.")
    return table


def flat(table: pd.DataFrame) -> pd.DataFrame:
    """Named index levels become columns, and the rows are numbered afresh."""
    named = [name for name in table.index.names if name and name not in table.columns]
    return (table.reset_index(named) if named else table).reset_index(drop=True)


def measure(table: pd.DataFrame, column: str) -> pd.DataFrame:
    """Put ``column`` and its interval, if it has one, in the place of score, low and high."""
    return table.drop(columns="null_high", errors="ignore").assign(
        score=table[column],
        low=table.get(f"{column}_low", np.nan),
        high=table.get(f"{column}_high", np.nan),
    )


def split(table: pd.DataFrame, column: str) -> dict[str, pd.DataFrame]:
    """The rows for each value of ``column``, in order of appearance."""
    return {str(key): rows for key, rows in table.groupby(column, sort=False, observed=True)}


def varying(table: pd.DataFrame, *columns: str) -> list[str]:
    """Those of ``columns`` that the table has, with more than one value."""
    return [name for name in columns if name in table and table[name].nunique(dropna=False) > 1]


def pick_layers(table: pd.DataFrame, layers: Sequence[int] | None, count: int) -> list[int]:
    """The layers asked for, or else the middles of ``count`` equal runs of the table's layers."""
    present = sorted(set(table["layer"].tolist()))
    if layers is None:
        runs = np.array_split(present, min(count, len(present)))
        return [int(run[len(run) // 2]) for run in runs]
    return [choose(layer, present, "layer") for layer in layers]


def pick_layer(table: pd.DataFrame, layer: int | None) -> int:
    """The layer asked for, or else the table's middle one."""
    return pick_layers(table, None if layer is None else [layer], 1)[0]
