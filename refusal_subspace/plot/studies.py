"""Several studies' verdicts in one grid."""

import pandas as pd
import plotly.graph_objects as go

from . import marks
from .tables import read
from .theme import plain, wrapped

_FILLS = {
    "supported": "#BBDDF2",
    "contradicted": "#F6C5A8",
    "inconclusive": "#F7F1C6",
    "not testable": "#EEEEEE",
}


def side_by_side(table: pd.DataFrame) -> go.Figure:
    """A row for each claim and a column for each study, with its verdict, figure and interval.

    Examples:
        >>> table = pd.DataFrame({"study": ["a", "b"], "claim": "Tasks cluster",
        ...     "score": [0.4, 0.0],
        ...                       "low": [0.3, -0.1], "high": [0.5, 0.1], "why": "",
        ...                       "verdict": ["supported", "inconclusive"]})
        >>> figure = rs.plot.side_by_side(table)
    """
    table = read(table, "side_by_side")
    figure, _ = marks.grid([""], height=60 + 38 * table["claim"].nunique())
    figures = [
        f"<br>{row.score:.2f} [{row.low:.2f}, {row.high:.2f}]" if pd.notna(row.score) else ""
        for row in table.itertuples()
    ]
    figure.add_heatmap(
        x=table["study"].map(plain),
        y=table["claim"].map(lambda claim: wrapped(claim, 55)),
        z=table["verdict"].map(list(_FILLS).index),
        zmin=0,
        zmax=len(_FILLS) - 1,
        colorscale=list(_FILLS.values()),
        showscale=False,
        text="<b>" + table["verdict"] + "</b>" + figures,
        texttemplate="%{text}",
        textfont_size=12,
        customdata=table["why"].map(wrapped),
        hovertemplate="%{customdata}<extra></extra>",
        xgap=3,
        ygap=3,
    )
    bare = {"type": "category", "showline": False, "showgrid": False, "ticks": ""}
    return figure.update_xaxes(bare, side="top").update_yaxes(bare, autorange="reversed")
