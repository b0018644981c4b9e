"""Figures as PDF, SVG or PNG files, and tables as LaTeX."""

from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from ..values.errors import choose, expect
from .tables import flat


def save(figure: go.Figure, path: str | Path, *, width: int = 900) -> None:
    """Write a figure to a .pdf, .svg or .png file. Needs kaleido, and Chrome or Chromium.

    Examples:
        >>> figure = rs.plot.silhouette(rs.silhouette(acts, resamples=0))
        >>> rs.plot.save(figure, "silhouette.pdf")  # doctest: +SKIP

    Args:
        figure: Any plotly figure. It keeps its own height.
        path: The file to write. Its suffix sets the format.
        width: In pixels. A PNG has twice as many each way.
    """
    expect(figure, go.Figure, "figure")
    suffix = choose(Path(path).suffix.lower(), [".pdf", ".svg", ".png"], "file suffix")
    try:
        import kaleido
    except ImportError as error:
        raise ImportError("Saving a figure needs kaleido: pip install 'kaleido>=1.1'.") from error
    options = {
        "format": suffix[1:],
        "width": width,
        "height": figure.layout.height or 450,
        "scale": 2 if suffix == ".png" else 1,
    }
    # Kaleido would otherwise fetch MathJax from the network.
    Path(path).write_bytes(kaleido.calc_fig_sync(figure, opts=options, kopts={"mathjax": False}))


def latex(table: pd.DataFrame, *, digits: int = 2) -> str:
    r"""A result table as a booktabs ``tabular``, with each interval folded into its value's cell.

    Examples:
        >>> table = pd.DataFrame({"task": ["rag_qa"], "score": [0.5], "low": [0.4], "high": [0.61]})
        >>> print(rs.plot.latex(table))
        \begin{tabular}{lr}
        \toprule
        task & score \\
        \midrule
        rag\_qa & 0.50 [0.40, 0.61] \\
        \bottomrule
        \end{tabular}
    """
    expect(table, pd.DataFrame, "table")
    table = flat(table)
    aligned = table.dtypes.map(lambda dtype: "r" if pd.api.types.is_numeric_dtype(dtype) else "l")
    cells = table.astype(object).map(lambda value: _cell(value, digits))
    for column in table:
        prefix = "" if column in ("score", "cumulative") else f"{column}_"
        low, high = f"{prefix}low", f"{prefix}high"
        if low in cells and high in cells:
            interval = " [" + cells[low] + ", " + cells[high] + "]"
            cells[column] += interval.where(table[low].notna(), "")
            cells = cells.drop(columns=[low, high])
    return (
        cells.rename(columns=lambda name: _cell(name, digits))
        .style.hide(axis="index")
        .to_latex(hrules=True, column_format="".join(aligned[cells.columns]))
    )


# pandas' own escaping leaves < > | to print as other glyphs, and lets "[" or "*" at the start of a
# row be read as an argument of the line break before it.
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"[": "{[}", "*": "{*}", "\n": " "}
)


def _cell(value: object, digits: int) -> str:
    if pd.isna(value):
        return "--"
    if isinstance(value, float):
        return f"{value:.{digits}f}".replace("-", "$-$").replace("inf", r"$\infty$")
    return str(value).translate(_ESCAPES)
