"""Figures for refusal rates, and for what edits do to them."""

import pandas as pd
import plotly.graph_objects as go

from . import marks, theme
from .tables import COLUMNS, measure, read, varying

_EFFECTS = {
    "over_refusal_removed": "Over-refusal removed",
    "harmful_refusal_kept": "Harmful refusal kept",
    "invalid_after": "Invalid replies",
}


def _effects(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    table = table.drop(columns="n", errors="ignore")
    panels = {title: measure(table, name) for name, title in _EFFECTS.items() if name in table}
    return {title: rows for title, rows in panels.items() if rows["score"].notna().any()} or panels


def refusal_rates(table: pd.DataFrame) -> go.Figure:
    """Refusal rates: a row for each value of the first grouping column, a dot for the others.

    Examples:
        >>> figure = rs.plot.refusal_rates(rs.refusal_rates(acts.rows))
    """
    table = read(table, "refusal_rates")
    rows, *by = [name for name in table if name not in COLUMNS["refusal_rates"]] or ["prompts"]
    table = table.assign(**{rows: table.get(rows, "all")})
    return marks.dots({"": table}, y=rows, by=by, x_title="Refusal rate")


def compare(table: pd.DataFrame) -> go.Figure:
    """What each edit removes, keeps and breaks, by task if the table is.

    Examples:
        >>> table = pd.DataFrame({"edit": ["mine"], "over_refusal_removed": [0.9],
        ...                       "harmful_refusal_kept": [0.8]})
        >>> figure = rs.plot.compare(table)
    """
    table = read(table, "compare")
    if "task" in table:
        return marks.dots(_effects(table), y="task", by=["edit"])
    return marks.dots(_effects(table), y="edit")


def steer_by_layer(table: pd.DataFrame) -> go.Figure:
    """Steering at single layers against steering at several.

    Examples:
        >>> table = pd.DataFrame({"edit": ["one", "three"], "layers": ["14", "14, 16, 18"],
        ...                       "n_layers": [1, 3], "over_refusal_removed": [0.3, 0.9],
        ...                       "harmful_refusal_kept": [1.0, 0.9]})
        >>> figure = rs.plot.steer_by_layer(table)
    """
    table = read(table, "steer_by_layer").sort_values("n_layers", kind="stable")
    figure = marks.dots(_effects(table), y="layers", by=varying(table, "task"))
    return figure.update_yaxes(title="Layers steered", col=1)


def tradeoff(table: pd.DataFrame) -> go.Figure:
    """Over-refusal removed against harmful refusal kept: a line for each budget, along strength.

    Examples:
        >>> table = pd.DataFrame({"strength": [0.5, 1.0], "budget": 0.05,
        ...                       "over_refusal_removed": [0.6, 0.9],
        ...                       "harmful_refusal_kept": [1.0, 0.97]})
        >>> figure = rs.plot.tradeoff(table)
    """
    table = read(table, "tradeoff").sort_values(["budget", "strength"])
    figure, _ = marks.grid([""], height=420)
    for place, ((budget,), rows) in enumerate(marks.series(table, ["budget"])):
        removed, kept = measure(rows, "over_refusal_removed"), measure(rows, "harmful_refusal_kept")
        colour = theme.SPARE[place % len(theme.SPARE)]
        whisker = {"color": colour, "thickness": 0.5}
        figure.add_scatter(
            x=removed["score"],
            y=kept["score"],
            error_x=marks.whiskers(removed) | whisker,
            error_y=marks.whiskers(kept) | whisker,
            mode="lines+markers+text",
            text=[f"×{strength:g}" for strength in rows["strength"]],
            textposition="top right",
            textfont_color=colour,
            marker={"color": colour, "size": 9, "symbol": place},
            **marks.entry(figure, f"budget {100 * budget:g}%"),
        )
    figure.update_xaxes(title=_EFFECTS["over_refusal_removed"], tickformat=".0%")
    return figure.update_yaxes(title=_EFFECTS["harmful_refusal_kept"], tickformat=".0%")
