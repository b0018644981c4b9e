"""Figures for heads, layers and candidate directions, scored by intervening on the model."""

from typing import Any

import pandas as pd
import plotly.graph_objects as go

from ..values.errors import choose
from . import marks, theme
from .tables import measure, read, split, varying

_BYPASS = {"bypass": "Refusal log-odds, ablated", "bypass_rate": "Refusals bypassed, ablated"}
_SHARE = {"tickformat": ".0%", "range": [-0.04, 1.04]}
_THRESHOLD = {"color": theme.GREY, "dash": "dash", "width": 1}


def heads(effects: Any, *, method: str | None = None) -> go.Figure:
    """Every head's effect, with a panel for each task on one colour scale. Untried heads are grey.

    Examples:
        >>> table = pd.DataFrame({"method": "patching", "task": "all", "layer": 0, "head": [0, 1],
        ...                       "score": [-1.0, 0.2], "low": [-1.5, 0.0], "high": [-0.5, 0.4]})
        >>> figure = rs.plot.heads(table)

    Args:
        effects: The result of ``patch_heads``, ``attribute_heads``, ``head_contributions`` or
            ``ablate_heads``, or its table.
        method: Which to draw of a table that joins several, whose units differ. The first unless
            told.
    """
    table = read(effects.table() if hasattr(effects, "table") else effects, "heads")
    methods = split(table, "method")
    method = choose(method or next(iter(methods)), list(methods), "method")
    every = pd.MultiIndex.from_product(
        [range(table[name].max() + 1) for name in ("layer", "head")], names=["layer", "head"]
    ).to_frame(index=False)
    panels = {
        task: every.merge(rows, how="left") for task, rows in split(methods[method], "task").items()
    }
    figure = marks.heatmaps(panels, x="head", y="layer", title=f"Effect ({method})", signed=True)
    figure.update_layout(plot_bgcolor="#D9D9D9")
    return figure.update_xaxes(title="Head").update_yaxes(title="Layer", col=1)


def patch_layers(table: pd.DataFrame) -> go.Figure:
    """The effect of patching the residual stream at each layer.

    Examples:
        >>> table = pd.DataFrame({"layer": [1, 2], "series": "all", "score": [-0.1, -2.0],
        ...                       "low": [-0.3, -2.5], "high": [0.1, -1.5], "n": 20})
        >>> figure = rs.plot.patch_layers(table)
    """
    return marks.curves({"": read(table, "patch_layers")}, y_title="Change in refusal log-odds")


def flip_rates(table: pd.DataFrame) -> go.Figure:
    """How often patching one head turns a refusal into an answer, against the 50% threshold.

    Examples:
        >>> table = pd.DataFrame({"task": ["all"], "layer": 13, "head": 2, "flips": 2, "n": 5,
        ...                       "score": 0.4, "low": 0.12, "high": 0.77})
        >>> figure = rs.plot.flip_rates(table)
    """
    table = read(table, "flip_rates").sort_values(["layer", "head"])
    names = [f"L{row.layer}.H{row.head}" for row in table.itertuples()]
    figure = marks.dots({"": table.assign(name=names)}, y="name", by=["task"], x_title="Flip rate")
    return figure.add_vline(0.5, line=_THRESHOLD)


def score_directions(table: pd.DataFrame) -> go.Figure:
    """Each extractor by layer: bypass and KL under ablation, induced refusal, and cosine.

    Examples:
        >>> table = pd.DataFrame({"series": "pca", "position": -1, "layer": [1, 2], "cosine": 0.9,
        ...                       "kl": [0.01, 0.2], "bypass_rate": [0.1, 0.9], "induce_rate": 0.5})
        >>> figure = rs.plot.score_directions(table)
    """
    table = read(table, "score_directions")
    panels = {
        _BYPASS["bypass_rate"]: measure(table, "bypass_rate"),
        "KL on harmless prompts, ablated": measure(table, "kl"),
        "Refusals induced, added": measure(table, "induce_rate"),
        "Cosine with the difference in means": measure(table, "cosine"),
    }
    figure = marks.curves(panels, by=["series", *varying(table, "position")])
    figure.update_yaxes(_SHARE, col=1)
    return figure.update_yaxes(type="log", dtick=1, exponentformat="power", row=1, col=2)


def selection(result: Any, *, y: str = "bypass") -> go.Figure:
    """Every candidate's bypass against its KL, with the trade-off front and the one selected.

    Examples:
        >>> table = pd.DataFrame({"series": "pca", "position": -1, "layer": [1, 2],
        ...     "kl": [0.01, 0.2],
        ...                       "bypass": [-1.0, -3.0], "passed": [True, False], "front": True,
        ...                       "reason": ["", "KL too high"], "selected": [True, False]})
        >>> figure = rs.plot.selection(table)

    Args:
        result: The result of ``select_direction``, or its table. Hovering over a candidate shows
            why it failed.
        y: ``"bypass"``, which Arditi's rule ranks by, or ``"bypass_rate"`` for the post's rule.
    """
    table = read(getattr(result, "table", result), "selection").sort_values("kl")
    title = _BYPASS[choose(y, [name for name in _BYPASS if name in table], "measure")]
    figure, _ = marks.grid(["" if table["selected"].any() else "None selected"], height=420)

    def draw(rows: pd.DataFrame, name: str, **style: Any) -> None:
        if len(rows):
            figure.add_scatter(x=rows["kl"], y=rows[y], **marks.entry(figure, name), **style)

    layer = "L" + table["layer"].astype(str) + "&nbsp;" * 4
    front = table[table["front"]]
    draw(
        front,
        "trade-off front",
        mode="lines+text",
        line=_THRESHOLD,
        text=layer[front.index],
        textposition="bottom left",
        hoverinfo="skip",
    )
    for (name, passed), rows in marks.series(table, ["series", "passed"]):
        draw(
            rows,
            marks.label((name, "passed" if passed else "failed")),
            mode="markers",
            marker={
                "color": theme.colour(name),
                "size": 8,
                "symbol": "circle" if passed else "circle-open",
            },
            text=[
                f"layer {row.layer}, position {row.position}<br>{theme.wrapped(row.reason)}"
                for row in rows.fillna({"reason": ""}).itertuples()
            ],
            hoverinfo="text",
        )
    ring = {
        "symbol": "circle-open",
        "size": 18,
        "color": theme.colour("task steering"),
        "line_width": 2,
    }
    draw(table[table["selected"]], "selected", mode="markers", marker=ring, hoverinfo="skip")
    figure.update_xaxes(title="KL on harmless prompts", type="log", dtick=1, exponentformat="power")
    return figure.update_yaxes(_SHARE if y == "bypass_rate" else {}, title=title)
