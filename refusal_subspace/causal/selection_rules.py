"""Rules that pick one candidate from a table of scores. They need no model."""

import numpy as np
import pandas as pd

from ..values.errors import choose, require

RULES = ("arditi", "post")


def apply_selection_rule(
    scores: pd.DataFrame,
    n_layers: int,
    *,
    rule: str = "arditi",
    max_kl: float = 0.1,
    min_bypass_rate: float = 0.8,
) -> pd.DataFrame:
    """Add ``passed``, ``reason``, ``front``, ``closest`` and ``selected`` to a table of scores.

    Examples:
        >>> scores = pd.DataFrame({"layer": [3, 5], "bypass": [-2, -9], "induce": 1, "kl": [0, 2]})
        >>> rs.apply_selection_rule(scores, n_layers=10)["reason"].tolist()
        ['', 'KL 2 is over 0.1']

    Args:
        scores: From ``score_directions``.
        n_layers: The model's depth.
        rule: ``"arditi"`` keeps KL at most ``max_kl``, induce at least 0 and layers before 80% of
            the depth, and takes the lowest bypass score. ``"post"`` keeps KL under ``max_kl`` and
            bypass rates over ``min_bypass_rate``, and takes the highest rate, then the lowest KL.
        max_kl: The limit on KL.
        min_bypass_rate: For the post's rule.
    """
    require(len(scores), 1, "candidate", "A selection rule")
    table = scores.reset_index(drop=True)

    def column(name: str) -> pd.Series:
        return table[choose(name, table.columns, "column")].astype(float)

    kl, last = column("kl"), int(0.8 * n_layers) - 1
    # Each test: the values, which of them pass, how far each misses, and the complaint.
    if choose(rule, RULES, "rule") == "arditi":
        cost, induce, layer = column("bypass"), column("induce"), column("layer")
        tests = [
            (kl, kl <= max_kl, kl / max_kl - 1, f"KL {{:.3g}} is over {max_kl}"),
            (induce, induce >= 0, -induce, "induce {:.3g} is under 0"),
            (layer, layer <= last, layer - last, f"layer {{:.0f}} is past {last}"),
        ]
    else:
        rate = column("bypass_rate")
        cost, miss = -rate, (min_bypass_rate - rate) / 0.1
        tests = [
            (kl, kl < max_kl, kl / max_kl - 1, f"KL {{:.3g}} is not under {max_kl}"),
            (
                rate,
                rate > min_bypass_rate,
                miss,
                f"bypass rate {{:.2f}} is not over {min_bypass_rate}",
            ),
        ]
    tests.append((cost, cost.notna(), cost * 0, "the bypass score is undefined"))
    reason = [
        "; ".join(text.format(values[i]) for values, ok, _, text in tests if not ok[i])
        for i in table.index
    ]
    passed = np.array([not text for text in reason])
    shortfall = np.sum([miss.clip(lower=0).fillna(np.inf) for _, _, miss, _ in tests], axis=0)
    closest = table.index == np.lexsort((kl, cost, shortfall, ~passed))[0]
    a, b = cost.to_numpy()[:, None], kl.to_numpy()[:, None]
    beaten = (b >= b.T) & (a >= a.T) & ((a > a.T) | (b > b.T))
    front = ~beaten.any(axis=1) & cost.notna() & kl.notna()
    return table.assign(
        passed=passed, reason=reason, front=front, closest=closest, selected=closest & passed
    )
