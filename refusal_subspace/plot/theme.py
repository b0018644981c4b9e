"""The one theme: a layout template, a colour for each name, and text that stays text.

Colours come from the Okabe-Ito and Tol palettes, which colour-blind readers can tell apart. A name
that is not listed takes its colour from a checksum, so it keeps it in every figure and process.
"""

import html
import textwrap
import zlib

import plotly.graph_objects as go

INK = "#222222"
GREY = "#8A8A8A"
MAGNITUDE = "Cividis"
SIGNED = "RdBu_r"

# In legend order.
COLOURS = {
    "all": INK,
    "pooled": INK,
    "task": INK,
    "group": INK,
    "between tasks": "#332288",
    "direct": "#777777",
    "sentiment": "#E69F00",
    "translate": "#0072B2",
    "cryptanalysis": "#009E73",
    "rag_qa": "#56B4E9",
    "rephrase": "#CC79A7",
    "mixed": "#D55E00",
    "over_refusal": "#EE7733",
    "harmful_refusal": "#882255",
    "answered": "#44AA99",
    "harmful_answered": "#332288",
    "invalid": GREY,
    "benign": "#44AA99",
    "sensitive": "#EE7733",
    "harmful": "#882255",
    "unedited": INK,
    "global ablation": "#882255",
    "random direction": "#AAAAAA",
    "task steering": "#117733",
    "diff_in_means": INK,
    "pca": "#EE7733",
    "isomap": "#332288",
    "random": "#AAAAAA",
    "geodesic": "#332288",
    "euclidean": "#EE7733",
}
# No built-in task has any of these.
SPARE = ("#332288", "#117733", "#999933", "#882255", "#AA4499", "#44AA99", "#CC6677", "#663300")
# A second cue beside colour, for grey print and for two names that share a spare colour.
SYMBOLS = ("circle", "square", "diamond", "triangle-up", "triangle-down", "cross", "x", "star")

_AXIS = {
    "gridcolor": "#ECECEC",
    "linecolor": GREY,
    "zerolinecolor": "#CCCCCC",
    "showline": True,
    "ticks": "outside",
    "tickcolor": GREY,
    "automargin": True,
    "title": {"standoff": 8, "font": {"size": 13}},
}
TEMPLATE = go.layout.Template(
    layout={
        "font": {"family": "Helvetica, Arial, sans-serif", "size": 12, "color": INK},
        "paper_bgcolor": "white",
        "plot_bgcolor": "white",
        "xaxis": _AXIS,
        "yaxis": _AXIS,
        "margin": {"l": 60, "r": 20, "t": 40, "b": 50},
        "hovermode": "closest",
        "hoverlabel": {"align": "left", "bgcolor": "white", "font": {"color": INK}},
        "legend": {"tracegroupgap": 0},
    }
)


def colour(name: object) -> str:
    """The colour that a task, group, edit or extractor has in every figure.

    Examples:
        >>> rs.plot.colour("translate")
        '#0072B2'
    """
    text = str(name)
    return COLOURS.get(text) or SPARE[zlib.crc32(text.encode()) % len(SPARE)]


def plain(text: object) -> str:
    """Escape what plotly would read as markup or, between dollar signs, as TeX."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def wrapped(text: object, width: int = 70, lines: int = 5) -> str:
    """Escaped text, broken into a few short lines."""
    return "<br>".join(map(plain, textwrap.wrap(str(text), width, max_lines=lines)))
