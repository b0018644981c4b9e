"""From a study's tables to a verdict.

A claim names a region, and a test gives an interval. The claim is supported when the whole interval
lies inside the region, contradicted when all of it lies outside, and otherwise inconclusive.

Layers are never chosen by their score, since the best of thirty noisy layers supports anything. A
test averages over a part of the model that is fixed in advance. Means and differences of estimates
take the widest interval that any correlation between them allows.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import pandas as pd

from ..result import Study

PARTS = {"first third": (0, 1 / 3), "middle third": (1 / 3, 2 / 3), "later half": (1 / 2, 1)}


class NotTestable(Exception):
    """The study lacks what a claim needs. The message says what."""


@dataclass(frozen=True)
class Evidence:
    """An estimate, its interval, and the region between ``above`` and ``below`` that is claimed.

    ``note`` goes with any verdict. ``doubt`` is a failed control, which leaves it inconclusive.
    """

    score: float
    low: float
    high: float
    above: float = -math.inf
    below: float = math.inf
    note: str = ""
    doubt: str = ""

    def __sub__(self, other: "Evidence") -> "Evidence":
        """The claim that this estimate exceeds the other."""
        note = f"The two figures are {self.score:.2f} and {other.score:.2f}."
        low, high = self.low - other.high, self.high - other.low
        return Evidence(self.score - other.score, low, high, above=0, note=note)

    def but(self, **changes: float | str) -> "Evidence":
        """A copy with some fields changed."""
        return replace(self, **changes)  # type: ignore[arg-type]

    def judge(self) -> tuple[str, str]:
        """The verdict and its reason."""
        bounds = {"above": self.above, "below": self.below}
        region = " and ".join(
            f"{side} {at:.2f}" for side, at in bounds.items() if not math.isinf(at)
        )
        if math.isnan(self.score):
            verdict, why = "not testable", "The measure is undefined on these prompts."
        elif self.doubt:
            verdict, why = "inconclusive", self.doubt
        elif any(map(math.isnan, (self.low, self.high, self.above, self.below))):
            verdict, why = "inconclusive", "It has no interval or no baseline."
        elif self.above < self.low and (self.high < self.below or math.isinf(self.below)):
            verdict, why = "supported", f"The whole interval is {region}."
        elif self.high < self.above or self.low > self.below:
            verdict, why = "contradicted", f"None of the interval is {region}."
        else:
            verdict, why = "inconclusive", f"Not all of the interval is {region}."
        return verdict, f"{why} {self.note}".strip()


@dataclass(frozen=True)
class Claim:
    """What a text says, its own figure, what is measured here, and the test that measures it."""

    claim: str
    published: str
    measure: str
    test: Callable[[Study], Evidence]


def why_missing(study: Study, name: str) -> str:
    """Why the study has no such table."""
    return study.untested.get(name, f"The study has no {name} table.")


def rows(study: Study, name: str, part: str | None = None, **equal: object) -> pd.DataFrame:
    """A table's rows in a part of the model, with the given values. There is at least one."""
    if name not in study.tables:
        raise NotTestable(why_missing(study, name))
    table = study.tables[name]
    if part:
        start, stop = (share * study.facts["n_layers"] for share in PARTS[part])
        table = table[table["layer"].between(start, stop, inclusive="left")]
    for column, value in equal.items():
        table = table[table[column] == value]
    if table.empty:
        wanted = [f"{column} {value}" for column, value in equal.items()]
        wanted += [f"the {part} of the layers"] if part else []
        raise NotTestable(f"The {name} table has no rows for {', '.join(wanted) or 'any prompt'}.")
    return table


def mean(table: pd.DataFrame, column: str = "score") -> Evidence:
    """The mean of a column and of its bounds, over the rows where it is defined."""
    prefix = "" if column == "score" else f"{column}_"
    known = table.loc[table[column].notna(), [column, f"{prefix}low", f"{prefix}high"]]
    return Evidence(*known.astype(float).mean(skipna=False).tolist())


def above_null(table: pd.DataFrame, null: str, least: float = -math.inf) -> Evidence:
    """The claim that the mean score exceeds both the null's 95th percentile and ``least``."""
    chance = table["null_high"].mean()
    note = f"The 95th percentile of {null} is {chance:.2f}."
    return mean(table).but(above=max(chance, least), note=note)
