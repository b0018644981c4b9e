"""The four kinds of figure that every plot is made of: curves, dots, clouds and heatmaps.

Each takes ``panels``, a table for each panel under the panel's title, and reads the value and its
interval from the columns score, low and high.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from . import theme
from .theme import plain

Panels = Mapping[str, pd.DataFrame]
Cell = dict[str, int]

_DASHES = ("dot", "dash", "dashdot")


def grid(
    titles: Sequence[str], *, height: int = 340, **shared: Any
) -> tuple[go.Figure, list[Cell]]:
    """An empty themed figure with a panel for each title, and each panel's row and column."""
    columns = 2 if len(titles) == 4 else min(len(titles), 3)
    rows = math.ceil(len(titles) / columns)
    figure = make_subplots(
        rows,
        columns,
        subplot_titles=[plain(title) for title in titles],
        horizontal_spacing=0.03 if shared.get("shared_yaxes") else 0.08,
        vertical_spacing=95 / (height * rows),
        figure=go.Figure(layout={"template": theme.TEMPLATE, "height": height * rows + 30}),
        **shared,
    )
    figure.update_annotations(font_size=13, yshift=4)
    return figure, [{"row": i // columns + 1, "col": i % columns + 1} for i in range(len(titles))]


def series(table: pd.DataFrame, by: Sequence[str]) -> Iterator[tuple[tuple, pd.DataFrame]]:
    """Each key of ``by`` with its rows: the theme's names in its order, then the rest."""
    groups = (
        table.groupby(list(by), sort=False, observed=True, dropna=False) if by else [((), table)]
    )
    rank = {name: place for place, name in enumerate(theme.COLOURS)}
    return iter(sorted(groups, key=lambda group: [rank.get(k, len(rank)) for k in group[0]]))


def label(key: tuple) -> str:
    """A series' name as the legend shows it."""
    return " · ".join(map(plain, key))


def entry(figure: go.Figure, name: str) -> dict[str, Any]:
    """Options that give all the traces of one name a single legend entry."""
    listed = any(trace.showlegend and trace.name == name for trace in figure.data)
    return {"name": name, "legendgroup": name, "showlegend": bool(name) and not listed}


def key(figure: go.Figure, name: str, **style: Any) -> None:
    """A legend entry that explains a dash or a symbol, and draws nothing."""
    figure.add_scatter(x=[None], y=[None], legendrank=2000, **entry(figure, name), **style)


def _style(names: tuple, symbols: dict[tuple, str]) -> dict[str, Any]:
    """The line has the first name's colour and the markers the last's, which shows a pair."""
    symbol = symbols.setdefault(names, theme.SYMBOLS[len(symbols) % len(theme.SYMBOLS)])
    colours = [theme.colour(name) for name in names] or [theme.INK]
    marker = {"color": colours[-1], "symbol": symbol}
    return {"line": {"color": colours[0], "width": 2}, "marker": marker}


def _readout(rows: pd.DataFrame) -> list[str]:
    """Hover text: the value, then its interval and count where there are any."""
    return [
        f"{row['score']:.3g}"
        + (f" [{row['low']:.3g}, {row['high']:.3g}]" if pd.notna(row.get("low")) else "")
        + (f", n = {row['n']:.0f}" if "n" in row else "")
        for row in rows.to_dict("records")
    ]


def whiskers(rows: pd.DataFrame) -> dict[str, Any]:
    """Error bars from low to high."""
    above, below = rows["high"] - rows["score"], rows["score"] - rows["low"]
    return {"array": above, "arrayminus": below, "thickness": 1.2, "width": 0}


def _step(values: pd.Series) -> int | None:
    """A tick for each of a few whole numbers, which plotly would otherwise put ticks between."""
    few = pd.api.types.is_integer_dtype(values) and values.max() - values.min() < 10
    return 1 if few else None


def _require_unique(rows: pd.DataFrame, columns: list[str]) -> None:
    repeated = rows.loc[rows.duplicated(columns), columns]
    if len(repeated):
        raise ValueError(
            f"The table has several rows for {repeated.to_dict('records')[0]}, which would be "
            "drawn on top of each other. Filter it, or tell joined tables apart by 'series'."
        )


def curves(
    panels: Panels,
    *,
    x: str = "layer",
    by: Sequence[str] = ("series",),
    x_title: str | None = None,
    y_title: str | None = None,
    baselines: Mapping[str, str] | None = None,
) -> go.Figure:
    """A line and a band for each series. ``baselines`` names the columns to draw as thin dashes.

    The y axes include zero, so that noise is not magnified, and are shared if they have a title.
    """
    figure, cells = grid(list(panels), shared_yaxes="all" if y_title else False)
    symbols: dict[tuple, str] = {}
    for cell, table in zip(cells, panels.values(), strict=True):
        columns = [column for column in by if column in table]
        _require_unique(table, [*columns, x])
        for names, rows in series(table.sort_values(x, kind="stable"), columns):
            style, name = _style(names, symbols), label(names)
            quiet = {"x": rows[x], "mode": "lines", "legendgroup": name, "showlegend": False}
            if "low" in rows and len(known := rows.dropna(subset=["low", "high"])):
                figure.add_scatter(
                    **quiet | {"x": [*known[x], *known[x][::-1]]},
                    y=[*known["high"], *known["low"][::-1]],
                    fill="toself",
                    fillcolor=style["line"]["color"],
                    # One point has no area, so its interval is drawn as a thick stroke.
                    line=style["line"] | {"width": 8 if len(known) == 1 else 0},
                    opacity=0.16,
                    hoverinfo="skip",
                    **cell,
                )
            for dash, (column, meaning) in zip(_DASHES, (baselines or {}).items(), strict=False):
                if column in rows and rows[column].notna().any():
                    line = style["line"] | {"dash": dash, "width": 1.2}
                    figure.add_scatter(**quiet, y=rows[column], name=meaning, line=line, **cell)
                    key(figure, meaning, mode="lines", line=line | {"color": theme.GREY})
            figure.add_scatter(
                x=rows[x],
                y=rows["score"],
                mode="lines+markers",
                text=_readout(rows),
                hovertemplate=f"{x} %{{x}}: %{{text}}",
                **style,
                **entry(figure, name),
                **cell,
            )
        figure.update_xaxes(dtick=_step(table[x]), **cell)
    figure.update_xaxes(title=x_title or x.capitalize()).update_yaxes(rangemode="tozero")
    return figure.update_yaxes(title=y_title, col=1)


def dots(
    panels: Panels, *, y: str, by: Sequence[str] = (), x_title: str | None = None
) -> go.Figure:
    """Shares from 0 to 100% with whiskers: a row for each value of ``y``, a dot for each series."""
    joined = pd.concat(panels.values())
    places = {names[0]: place for place, (names, _) in enumerate(series(joined, [y]))}
    slots = [names for names, _ in series(joined, by)]
    height = max(200, 90 + len(places) * (14 + 10 * len(slots)))
    figure, cells = grid(list(panels), height=height, shared_yaxes="all")
    symbols: dict[tuple, str] = {}
    for cell, table in zip(cells, panels.values(), strict=True):
        _require_unique(table, [*by, y])
        for names, rows in series(table, by):
            marker = _style(names, symbols)["marker"]
            shift = 0.7 * ((slots.index(names) + 0.5) / len(slots) - 0.5)
            figure.add_scatter(
                x=rows["score"],
                y=[places[name] + shift for name in rows[y]],
                error_x=whiskers(rows) | {"color": marker["color"]},
                mode="markers",
                marker=marker | {"size": 8},
                text=_readout(rows),
                hovertemplate="%{text}",
                **entry(figure, label(names)),
                **cell,
            )
    figure.update_xaxes(range=[-0.04, 1.04], tickformat=".0%", dtick=0.25, title=x_title)
    return figure.update_yaxes(
        tickvals=list(places.values()),
        ticktext=[plain(name) for name in places],
        range=[len(places) - 0.5, -0.5],
        showgrid=False,
        zeroline=False,
        minor={"tickvals": [place + 0.5 for place in places.values()], "showgrid": True},
        minor_gridcolor="#DDDDDD",
    )


def prompts(rows: pd.DataFrame) -> list[str]:
    """Hover text: each prompt, under its task and group. Never the reply."""
    return [
        "<b>" + label(tuple(row[c] for c in ("task", "group") if c in row)) + "</b><br>"
        f"{theme.wrapped(row.get('prompt', ''))}"
        for row in rows.to_dict("records")
    ]


def cloud(figure: go.Figure, rows: pd.DataFrame, name: object, **options: Any) -> None:
    """A point for each prompt at the columns x and y, in the colour of ``name``."""
    marker = {"color": theme.colour(name), "size": 6, "opacity": 0.7} | options.pop("marker", {})
    figure.add_scatter(
        x=rows["x"].astype("float32"),
        y=rows["y"].astype("float32"),
        mode="markers",
        marker=marker,
        text=prompts(rows),
        hoverinfo="text",
        **entry(figure, plain(name)) | options,
    )


def heatmaps(panels: Panels, *, x: str, y: str, title: str, signed: bool = False) -> go.Figure:
    """Scores on one colour scale for all panels, centred on zero if ``signed``."""
    figure, cells = grid(list(panels), height=380, shared_yaxes="all")
    for cell, table in zip(cells, panels.values(), strict=True):
        _require_unique(table, [x, y])
        figure.add_heatmap(
            x=table[x],
            y=table[y],
            z=table["score"].astype("float32"),
            text=_readout(table),
            hovertemplate=f"{y} %{{y}}, {x} %{{x}}: %{{text}}<extra></extra>",
            hoverongaps=False,
            coloraxis="coloraxis",
            **cell,
        )
        figure.update_xaxes(dtick=_step(table[x]), **cell)
        figure.update_yaxes(dtick=_step(table[y]), **cell)
    top = max(table["score"].abs().max() for table in panels.values()) or 1.0
    figure.update_xaxes(showgrid=False, zeroline=False).update_yaxes(showgrid=False, zeroline=False)
    return figure.update_layout(
        coloraxis={
            "colorscale": theme.SIGNED if signed else theme.MAGNITUDE,
            "cmin": -top if signed else 0,
            "cmax": top,
            "colorbar": {"title": {"text": plain(title), "side": "right"}, "thickness": 14},
        }
    )
