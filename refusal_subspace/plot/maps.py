"""Figures with a point for each prompt. Hovering shows the prompt, and never its reply."""

import pandas as pd
import plotly.graph_objects as go

from . import marks, theme
from .tables import pick_layer, read

_OUTLINE = {"opacity": 0.9, "line": {"color": theme.INK, "width": 0.6}}
# Drawn in this order, so that the refusals lie on top.
_GROUP_MARKERS: dict[str, dict] = {
    "answered": {"symbol": "circle", "size": 6, "opacity": 0.4},
    "harmful_answered": {"symbol": "square-open", "size": 6},
    "invalid": {"symbol": "diamond-open", "size": 6},
    "harmful_refusal": {"symbol": "x", "size": 7} | _OUTLINE,
    "over_refusal": {"symbol": "triangle-up", "size": 9} | _OUTLINE,
}


def _classes(table: pd.DataFrame) -> list[str]:
    """The column that colours the prompts, if the table has one."""
    return [column for column in ("group", "kind") if column in table][:1]


def project(table: pd.DataFrame, *, layer: int | None = None) -> go.Figure:
    """Each prompt's projection by group, at the table's middle layer unless told.

    Examples:
        >>> r = rs.diff_in_means(acts.where(group="harmful_refusal"), acts.where(group="answered"))
        >>> figure = rs.plot.project(rs.project(acts, r), layer=2)
    """
    table = read(table, "project")
    layer = pick_layer(table, layer)
    figure, _ = marks.grid([""])
    for names, rows in marks.series(table[table["layer"] == layer], _classes(table)):
        name = names[0] if names else "all"
        figure.add_box(
            x=rows["score"].astype("float32"),
            name=f"{theme.plain(name)} (n = {len(rows)})",
            marker={"color": theme.colour(name), "size": 4, "opacity": 0.55},
            line_width=1.2,
            boxpoints="all",
            jitter=0.8,
            pointpos=0,
            text=marks.prompts(rows),
            hoveron="points",
            hoverinfo="text",
            showlegend=False,
        )
    figure.update_yaxes(autorange="reversed")
    return figure.update_xaxes(title=f"Projection on the direction, layer {layer}")


def isomap_agreement(table: pd.DataFrame) -> go.Figure:
    """Each prompt's Isomap coordinate against its projection on a direction.

    Examples:
        >>> r = rs.pca_direction(acts)
        >>> figure = rs.plot.isomap_agreement(rs.isomap_agreement(acts, r, 1))
    """
    table = read(table, "isomap_agreement")
    layers = marks.series(table.assign(x=table["projection"], y=table["coordinate"]), ["layer"])
    panels = {
        f"Layer {n}, Pearson r = {rows['pearson'].iloc[0]:.3f}": rows for (n,), rows in layers
    }
    figure, cells = marks.grid(list(panels), height=400)
    for cell, panel in zip(cells, panels.values(), strict=True):
        for symbol, (names, rows) in enumerate(marks.series(panel, _classes(table))):
            marks.cloud(
                figure, rows, names[0] if names else "all", marker={"symbol": symbol}, **cell
            )
    figure.update_xaxes(title="Projection on the direction")
    return figure.update_yaxes(title="Isomap coordinate")


def pca_map(table: pd.DataFrame, *, layer: int | None = None) -> go.Figure:
    """Prompts on the first two components, with refusal directions as arrows and a layer slider.

    Examples:
        >>> figure = rs.plot.pca_map(rs.pca_map(acts, layers=[1, 2]), layer=2)
        >>> [step.label for step in figure.layout.sliders[0].steps]
        ['1', '2']

    Args:
        table: The result of ``rs.pca_map``. Colour shows the task and shape the group.
        layer: Where the slider starts, and so the layer that ``save`` writes. The middle one
            unless told.
    """
    table = read(table, "pca_map")
    start = pick_layer(table, layer)
    figure, _ = marks.grid([""], height=560)
    points = table[table["element"] == "prompt"]
    for (task,), _ in marks.series(points, ["task"]):
        marks.key(figure, theme.plain(task), mode="markers", marker_color=theme.colour(task))
    for (group,), _ in marks.series(points, ["group"]):
        marker = _GROUP_MARKERS.get(group, {}) | {"color": "#BBBBBB", "opacity": 1}
        marks.key(figure, theme.plain(group), mode="markers", marker=marker)

    titles = {}
    for number, rows in table.groupby("layer"):
        _draw_layer(figure, rows, meta=int(number), visible=bool(number == start))
        titles[number] = {
            "xaxis.title.text": f"PC1 ({rows['explained_x'].iloc[0]:.0%} of the variance)",
            "yaxis.title.text": f"PC2 ({rows['explained_y'].iloc[0]:.0%})",
        }
    steps = [
        {
            "label": str(number),
            "method": "update",
            "args": [
                {"visible": [trace.meta in (None, number) for trace in figure.data]},
                axes | {"xaxis.autorange": True, "yaxis.autorange": True},
            ],
        }
        for number, axes in titles.items()
    ]
    slider = {"active": list(titles).index(start), "currentvalue": {"prefix": "Layer "}}
    figure.update_layout(sliders=[slider | {"steps": steps, "pad": {"t": 45}}])
    # Equal scales keep the arrows' lengths and angles true.
    return figure.update_yaxes(scaleanchor="x").update_layout(titles[start])


def _draw_layer(figure: go.Figure, table: pd.DataFrame, **options: object) -> None:
    depth = {group: place for place, group in enumerate(_GROUP_MARKERS)}
    cells = marks.series(table[table["element"] == "prompt"], ["task", "group"])
    for (task, group), rows in sorted(cells, key=lambda cell: depth.get(cell[0][1], 0)):
        marks.cloud(figure, rows, task, marker=_GROUP_MARKERS.get(group, {}), **options)
    for arrow in table[table["element"] == "arrow"].itertuples():
        name = f"{marks.label((arrow.group, arrow.task))} →"
        shaft = {"x": [arrow.x0, arrow.x], "y": [arrow.y0, arrow.y], "legendgroup": name}
        head = {"symbol": "arrow", "angleref": "previous", "size": [0, 15], "opacity": 1}
        # A white stroke beneath sets the arrow off from points of its own colour.
        halo = {"color": "white", "width": 7}
        figure.add_scatter(**shaft, mode="lines", line=halo, showlegend=False, **options)
        figure.add_scatter(
            **shaft,
            name=name,
            mode="lines+markers",
            line={"color": theme.colour(arrow.task), "width": 3},
            marker=head | {"line": {"color": "white", "width": 1}},
            legendrank=3000,
            hovertemplate="%{fullData.name}<extra></extra>",
            **options,
        )
