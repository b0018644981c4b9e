"""Curves and heatmaps for the geometry of the two kinds of refusal.

Each function takes the table from the call of the same name and returns a figure, without showing
it. Tables of one call that are joined with a ``series`` column are drawn as several lines.
"""

from collections.abc import Sequence

import pandas as pd
import plotly.graph_objects as go

from . import marks
from .tables import measure, pick_layer, pick_layers, read, split, varying
from .theme import GREY, plain

_SHUFFLED = {"null_high": "shuffled labels, 95th pct"}
_COSINE = {"null_high": "null, 95th pct", "ceiling": "split-half ceiling"}


def projection_gap(table: pd.DataFrame) -> go.Figure:
    """The gap between two groups' projections by layer, raw and standardised.

    Examples:
        >>> refused, answered = acts.where(group="harmful_refusal"), acts.where(group="answered")
        >>> figure = rs.plot.projection_gap(rs.projection_gap(refused, answered, resamples=20))
    """
    table = read(table, "projection_gap")
    panels = {"Raw gap": measure(table, "gap"), "Gap in standard deviations": table}
    return marks.curves(panels, baselines=_SHUFFLED)


def centroid_distances(table: pd.DataFrame, *, layers: Sequence[int] | None = None) -> go.Figure:
    """Heatmaps of the distances between centroids on one scale, at four layers unless told.

    Examples:
        >>> table = rs.centroid_distances(acts, resamples=0)
        >>> figure = rs.plot.centroid_distances(table, layers=[2])
    """
    table = read(table, "centroid_distances")
    table = pd.concat([table, table.rename(columns={"a": "b", "b": "a"})]).drop_duplicates()
    order = [plain(names[0]) for names, _ in marks.series(table, ["a"])]
    table = table.assign(a=table["a"].map(plain), b=table["b"].map(plain))
    panels = {f"Layer {n}": table[table["layer"] == n] for n in pick_layers(table, layers, 4)}
    figure = marks.heatmaps(panels, x="b", y="a", title="Distance between centroids")
    figure.update_traces(texttemplate="%{z:.3~r}", xgap=2, ygap=2)
    axis = {"type": "category", "categoryarray": order}
    return figure.update_xaxes(axis).update_yaxes(axis, autorange="reversed")


def behaviour_distances(table: pd.DataFrame) -> go.Figure:
    """Over-refusal against answered centroids by layer: within each task, and pooled.

    Examples:
        >>> figure = rs.plot.behaviour_distances(rs.behaviour_distances(acts, resamples=20))
    """
    panels = {"": read(table, "behaviour_distances")}
    return marks.curves(panels, y_title="Distance between centroids", baselines=_SHUFFLED)


def silhouette(table: pd.DataFrame) -> go.Figure:
    """The silhouette score by layer, beside shuffled labels.

    Examples:
        >>> figure = rs.plot.silhouette(rs.silhouette(acts, by="task", resamples=20))
    """
    return marks.curves({"": read(table, "silhouette")}, y_title="Silhouette", baselines=_SHUFFLED)


def cosine(table: pd.DataFrame) -> go.Figure:
    """The cosine between two directions by layer.

    Examples:
        >>> r = rs.diff_in_means(acts.where(group="harmful_refusal"), acts.where(group="answered"))
        >>> figure = rs.plot.cosine(rs.cosine(r, rs.pca_direction(acts)))
    """
    baselines = {"null_high": "random directions, 95th pct"}
    return marks.curves({"": read(table, "cosine")}, y_title="Cosine", baselines=baselines)


def contrast_cosine(table: pd.DataFrame) -> go.Figure:
    """The cosine between two contrasts by layer, with its null, ceiling and naive estimate.

    Examples:
        >>> pairs = [(acts.where(group=group), acts.where(group="answered"))
        ...          for group in ("over_refusal", "harmful_refusal")]
        >>> figure = rs.plot.contrast_cosine(rs.contrast_cosine(*pairs, resamples=20))
    """
    baselines = _COSINE | {"naive": "naive cosine"}
    return marks.curves({"": read(table, "contrast_cosine")}, y_title="Cosine", baselines=baselines)


def task_cosines(table: pd.DataFrame) -> go.Figure:
    """Task against task for each kind of refusal: the line is one task, the markers the other.

    Examples:
        >>> figure = rs.plot.task_cosines(rs.task_cosines(acts, resamples=20))
    """
    panels = split(read(table, "task_cosines"), "group")
    return marks.curves(panels, by=["a", "b"], y_title="Cosine", baselines=_COSINE)


def layer_cosine(table: pd.DataFrame) -> go.Figure:
    """How far a direction keeps its heading from each layer to the next.

    Examples:
        >>> figure = rs.plot.layer_cosine(rs.layer_cosine(rs.pca_direction(acts)))
    """
    return marks.curves({"": read(table, "layer_cosine")}, y_title="Cosine with the next layer")


def direction_norms(table: pd.DataFrame) -> go.Figure:
    """The length of a difference in means by layer, beside shuffled labels.

    Examples:
        >>> refused, answered = acts.where(group="over_refusal"), acts.where(group="answered")
        >>> figure = rs.plot.direction_norms(rs.direction_norms(refused, answered, resamples=20))
    """
    panels = {"": read(table, "direction_norms")}
    return marks.curves(panels, y_title="Norm of the difference in means", baselines=_SHUFFLED)


def dimensionality(table: pd.DataFrame) -> go.Figure:
    """n80 and the first component's share of the variance, by layer.

    Examples:
        >>> figure = rs.plot.dimensionality(rs.dimensionality(acts, resamples=20))
    """
    table = read(table, "dimensionality")
    panels = {"Components for 80% of the variance": table, "PC1's share": measure(table, "pc1")}
    figure = marks.curves(panels, by=["series", *varying(table, "centre")])
    return figure.update_yaxes(tickformat=".0%", col=2)


def explained_variance(table: pd.DataFrame, *, layer: int | None = None) -> go.Figure:
    """Variance explained by the leading components, at the table's middle layer unless told.

    Examples:
        >>> figure = rs.plot.explained_variance(rs.explained_variance(acts, resamples=20), layer=2)
    """
    table = read(table, "explained_variance")
    layer = pick_layer(table, layer)
    table = table[table["layer"] == layer]
    panels = {
        f"Cumulative variance, layer {layer}": table.assign(score=table["cumulative"]),
        f"Each component's share, layer {layer}": measure(table, "share"),
    }
    figure = marks.curves(panels, x="component", by=["series", *varying(table, "centre")])
    figure.add_hline(0.8, line={"color": GREY, "dash": "dash", "width": 1}, row=1, col=1)
    return figure.update_yaxes(tickformat=".0%")


def principal_angles(table: pd.DataFrame) -> go.Figure:
    """The angles between two subspaces, beside those between random ones.

    Examples:
        >>> s, t = (rs.subspace(acts.where(group=group), 2, rank=3)
        ...         for group in ("over_refusal", "harmful_refusal"))
        >>> figure = rs.plot.principal_angles(rs.principal_angles(s, t))
    """
    panels = {"": measure(read(table, "principal_angles"), "degrees")}
    baselines = {"null": "random subspaces"}
    figure = marks.curves(panels, x="component", y_title="Angle in degrees", baselines=baselines)
    return figure.update_yaxes(range=[-3, 93], dtick=15)


def probe(table: pd.DataFrame) -> go.Figure:
    """A probe's balanced accuracy by layer, beside shuffled labels and the words alone.

    Examples:
        >>> figure = rs.plot.probe(rs.probe(acts, target="task", resamples=20))
    """
    baselines = _SHUFFLED | {"words": "bag of words"}
    panels = {"": read(table, "probe")}
    figure = marks.curves(panels, y_title="Balanced accuracy", baselines=baselines)
    return figure.update_yaxes(range=[0, 1.04])
