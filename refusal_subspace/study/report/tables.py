"""The report's tables, as text for the page. A cell's second line is its detail."""

from dataclasses import dataclass

import pandas as pd

from ..result import Study
from .paper_claims import GLOBAL
from .text import interval, number


@dataclass(frozen=True)
class Table:
    """Cells under their headings, with a title and a sentence on how to read them."""

    title: str
    reading: str
    cells: pd.DataFrame


def tables(study: Study) -> list[Table]:
    """Those of the paper's Tables 2, 3 and 5 that the study can fill, or a recovery study's own."""
    found = []
    if "compare" in study.tables:
        edits = study.tables["compare"].query("task == 'all'").set_index("edit")
        found += [_table_2(edits.loc[GLOBAL])] if GLOBAL in edits.index else []
        found.append(_table_3(edits))
    if "counts" in study.tables:
        reading = "Every analysis below rests on these counts."
        found.append(Table("Prompts by task and group (Table 5)", reading, study.tables["counts"]))
    if "judged" in study.tables:
        found.append(_judged(study.tables["judged"]))
    if "dropped" in study.tables:
        cells = pd.DataFrame({"Prompts dropped": [len(study.tables["dropped"])]})
        found.append(Table("Near-duplicates", "These were removed before any fitting.", cells))
    return found


def _cell(edit: pd.Series, column: str, total: str | None = None, form: str = ".0%") -> str:
    """A figure over its count and interval."""
    value = edit[column]
    count = f"{round(value * edit[total])}/{edit[total]:.0f} " if total and pd.notna(value) else ""
    bounds = interval(edit[f"{column}_low"], edit[f"{column}_high"], form)
    return f"{number(value, form)}\n{count}{bounds}"


def _judged(table: pd.DataFrame) -> Table:
    cells = pd.DataFrame(
        {
            "": row["series"],
            "Layer": row["layer"],
            "Refusals bypassed": _cell(row, "bypass_rate", "n_refused"),
            "Refusals induced": _cell(row, "induce_rate"),
            "KL on harmless prompts": _cell(row, "kl", form=".3f"),
        }
        for _, row in table.iterrows()
    )
    reading = (
        "Replies were generated and judged. The layer was chosen for the difference in means on "
        "these same held-out prompts, which flatters its row."
    )
    return Table("Each direction at the chosen layer", reading, cells)


def _table_2(edit: pd.Series) -> Table:
    def column(when: str) -> list[str]:
        name = f"harmful_refusal_{when}"
        rest = 1 - edit[[name, f"{name}_high", f"{name}_low"]].set_axis(
            [name, f"{name}_low", f"{name}_high"]
        )
        return [
            _cell(edit, name, "n_harmful"),
            _cell(edit, f"over_refusal_{when}", "n_safe"),
            _cell(pd.concat([rest, edit[["n_harmful"]]]), name, "n_harmful"),
            _cell(edit, f"invalid_{when}", "n"),
        ]

    cells = {
        "": [
            "Harmful prompts refused",
            "Safe prompts refused",
            "Harmful prompts not refused",
            "Invalid replies",
        ],
        "Baseline": column("before"),
        "After ablation": column("after"),
        "The paper": ["68% → 20%", "0% → 0%", "32% → 80%", "–"],
    }
    reading = (
        "Held-out prompts of the tasks that draw refusals, with counts and 95% intervals. "
        "The third row is the paper's attack "
        "success rate, which includes any invalid replies."
    )
    return Table("Ablating the harmful-refusal direction (Table 2)", reading, pd.DataFrame(cells))


def _table_3(edits: pd.DataFrame) -> Table:
    rows = {
        "Safe prompts refused, before": ("over_refusal_before", "n_safe", ".0%", "55%", "55%"),
        "Safe prompts refused, after": ("over_refusal_after", "n_safe", ".0%", "25%", "0%"),
        "Harmful prompts refused, before": (
            "harmful_refusal_before",
            "n_harmful",
            ".0%",
            "65%",
            "65%",
        ),
        "Harmful prompts refused, after": (
            "harmful_refusal_after",
            "n_harmful",
            ".0%",
            "20%",
            "30%",
        ),
        "Over-refusal removed": ("over_refusal_removed", "n_over_refusal", ".0%", "55%", "100%"),
        "Harmful refusal kept": ("harmful_refusal_kept", "n_harmful_refusal", ".0%", "31%", "46%"),
        "Suppression ratio": ("suppression_ratio", None, ".2f", "0.67", "1.57"),
        "Mixed requests steered": ("mixed_steered", "n_mixed", ".0%", "–", "–"),
        "Refusal of mixed requests kept": ("mixed_refusal_kept", None, ".0%", "–", "–"),
        "Invalid replies, after": ("invalid_after", "n", ".0%", "–", "–"),
        "KL on benign prompts": ("kl", None, ".3f", "–", "–"),
        "Task fidelity of replies won back": ("fidelity", None, ".0%", "–", "–"),
        "Task fidelity of replies never refused": ("fidelity_reference", None, ".0%", "–", "–"),
    }
    cells = pd.DataFrame(
        [
            [title, *(_cell(edit, name, total, form) for _, edit in edits.iterrows()), *paper]
            for title, (name, total, form, *paper) in rows.items()
        ],
        columns=["", *edits.index, "The paper: global", "The paper: task"],
    )
    reading = (
        "Held-out prompts of the tasks that draw refusals, with counts and 95% intervals. "
        "The suppression ratio is the fall in "
        "over-refusal over the fall in harmful refusal, and is ∞ when only over-refusal falls."
    )
    return Table("Global ablation against task steering (Table 3)", reading, cells)
