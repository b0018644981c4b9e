"""The table of claims, for one study or for several."""

import math
from collections.abc import Mapping

import pandas as pd

from ...values.errors import expect
from ..result import Study
from . import paper_claims, post_claims
from .evidence import Claim, NotTestable

_CLAIMS = {"over_refusal": paper_claims.CLAIMS, "recovery": post_claims.CLAIMS}
_COLUMNS = ["claim", "published", "measure", "score", "low", "high", "verdict", "why"]


def claims(study: Study) -> pd.DataFrame:
    """Each published claim beside this model's figure, with a verdict from its interval.

    Examples:
        >>> tables = {"silhouette_task": rs.silhouette(acts, by="task", resamples=50)}
        >>> table = rs.claims(rs.Study("over_refusal", {"n_layers": 4}, tables, {}))
        >>> table.loc[table["score"].notna(), ["claim", "verdict"]].to_dict("records")
        [{'claim': 'Tasks form clusters in the middle layers', 'verdict': 'supported'}]

    Returns:
        A row for each claim: ``claim``; ``published``, the paper's or post's figure; ``measure``,
        ``score``, ``low`` and ``high`` for this model; ``verdict``, which is supported,
        contradicted, inconclusive or not testable; and ``why``.
    """
    expect(study, Study, "study")
    return pd.DataFrame(
        [(c.claim, c.published, c.measure, *_test(c, study)) for c in _CLAIMS[study.kind]],
        columns=_COLUMNS,
    )


def _test(claim: Claim, study: Study) -> tuple[float, float, float, str, str]:
    try:
        evidence = claim.test(study)
    except NotTestable as reason:
        return math.nan, math.nan, math.nan, "not testable", str(reason)
    return evidence.score, evidence.low, evidence.high, *evidence.judge()


def side_by_side(studies: Mapping[str, Study]) -> pd.DataFrame:
    """The claims of several studies in one table, which ``rs.plot.side_by_side`` draws.

    Examples:
        >>> empty = rs.Study("recovery", {"n_layers": 4, "layer": None}, {}, {})
        >>> rs.side_by_side({"first": empty, "second": empty})["study"].unique().tolist()
        ['first', 'second']

    Returns:
        The columns of ``claims``, after ``study``.
    """
    if not isinstance(studies, Mapping) or not studies:
        raise ValueError("Name each study: side_by_side({'Llama': first, 'Qwen': second}).")
    tables = {name: claims(study) for name, study in studies.items()}
    return pd.concat(tables, names=["study"]).reset_index("study").reset_index(drop=True)
