"""Figures for directions recovered without labels, and for directions as classifiers."""

import pandas as pd
import plotly.graph_objects as go

from . import marks, theme
from .tables import measure, read, split

_METRICS = {"cosine": "Cosine with the difference in means", "auroc": "AUROC"}


def _by_set(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return split(table, "set") if "set" in table else {"": table}


def recovery_diagnostics(table: pd.DataFrame) -> go.Figure:
    """The label-free warning signs by layer: stability under resampling, and the eigengap.

    Examples:
        >>> figure = rs.plot.recovery_diagnostics(rs.recovery_diagnostics(acts, resamples=5))
    """
    table = read(table, "recovery_diagnostics")
    panels = {"Stability under resampling": table, "Eigengap": measure(table, "eigengap")}
    return marks.curves(panels)


def auroc(table: pd.DataFrame) -> go.Figure:
    """AUROC by layer beside random directions, with a panel for each value of a ``set`` column.

    Examples:
        >>> harmful, harmless = acts.where(group="harmful_refusal"), acts.where(group="answered")
        >>> table = rs.auroc(harmful, harmless, rs.pca_direction(acts), resamples=20)
        >>> figure = rs.plot.auroc(table)
    """
    baselines = {"null_high": "random directions, 95th pct"}
    figure = marks.curves(_by_set(read(table, "auroc")), y_title="AUROC", baselines=baselines)
    return figure.update_yaxes(rangemode="normal", autorangeoptions_include=[0.5, 1.02])


def roc(table: pd.DataFrame) -> go.Figure:
    """ROC curves, with the random directions in grey and a panel for each ``set``.

    Examples:
        >>> harmful, harmless = acts.where(group="harmful_refusal"), acts.where(group="answered")
        >>> figure = rs.plot.roc(rs.roc(harmful, harmless, rs.pca_direction(acts)[2]))
    """
    panels = _by_set(read(table, "roc"))
    figure, cells = marks.grid(list(panels), height=400, shared_yaxes="all")
    for cell, panel in zip(cells, panels.values(), strict=True):
        curves = marks.series(panel.sort_values(["fpr", "tpr"]), ["series"])
        for place, ((name,), rows) in enumerate(curves):
            random = str(name).startswith("random")
            name = "random" if random else name
            # Good directions all hug the corner, so dashes keep those beneath in sight.
            line = (
                {"width": 1}
                if random
                else {"width": 2.5, "dash": ("solid", "dash", "dot")[place % 3]}
            )
            figure.add_scatter(
                x=rows["fpr"],
                y=rows["tpr"],
                mode="lines",
                line=line | {"color": theme.colour(name)},
                **marks.entry(figure, theme.plain(name)),
                **cell,
            )
    figure.update_xaxes(title="False positive rate", range=[-0.02, 1.02])
    return figure.update_yaxes(title="True positive rate", range=[-0.02, 1.02], col=1)


def curvature(table: pd.DataFrame) -> go.Figure:
    """What a geodesic and a Euclidean embedding leave unexplained, and the test of the difference.

    Examples:
        >>> figure = rs.plot.curvature(rs.curvature(acts, layers=[1], resamples=5))
    """
    table = read(table, "curvature")
    embeddings = [measure(table, name).assign(series=name) for name in ("geodesic", "euclidean")]
    panels = {"Residual variance": pd.concat(embeddings), "Curvature score": table}
    return marks.curves(panels, baselines={"null_high": "straightened, 95th pct"})


def _sweep(table: pd.DataFrame, x: str, x_title: str) -> go.Figure:
    panels = {_METRICS[metric]: rows for metric, rows in split(table, "metric").items()}
    return marks.curves(panels, x=x, x_title=x_title)


def sweep_size(table: pd.DataFrame) -> go.Figure:
    """Recovery against the number of prompts, with bands over seeds.

    Examples:
        >>> harmful, harmless = acts.where(group="harmful_refusal"), acts.where(group="answered")
        >>> table = rs.sweep_size(harmful, harmless, 2, sizes=[8, 16],
        ...                       extractors={"pca": rs.pca_direction})
        >>> figure = rs.plot.sweep_size(table)
    """
    table = read(table, "sweep_size")
    figure = _sweep(table, "size", "Sample size")
    return figure.update_xaxes(type="log", dtick=None, tickvals=sorted(set(table["size"])))


def sweep_imbalance(table: pd.DataFrame) -> go.Figure:
    """Recovery against the share of harmful prompts, with bands over seeds.

    Examples:
        >>> harmful, harmless = acts.where(group="harmful_refusal"), acts.where(group="answered")
        >>> table = rs.sweep_imbalance(harmful, harmless, 2, extractors={"pca": rs.pca_direction})
        >>> figure = rs.plot.sweep_imbalance(table)
    """
    figure = _sweep(read(table, "sweep_imbalance"), "share", "Share of harmful prompts")
    return figure.update_xaxes(tickformat=".0%")
