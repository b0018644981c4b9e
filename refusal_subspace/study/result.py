"""A finished study: its facts, its tables, and what could not be tested."""

import json
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ..values import storage

#: The table of prompts carries the user's other columns, which may hold anything.
_SHARED = ["prompt", "content", "kind", "task", "wording", "source", "verdict", "refused", "group"]


@dataclass(frozen=True, eq=False, repr=False)
class Study:
    """The result of ``run_study`` or ``run_recovery``.

    Attributes:
        kind: ``"over_refusal"`` or ``"recovery"``.
        facts: The model, settings and versions.
        tables: Each analysis, as the table that its public call returns.
        untested: For each table that could not be made, why.
    """

    kind: str
    facts: dict[str, Any]
    tables: dict[str, pd.DataFrame]
    untested: dict[str, str]

    def __repr__(self) -> str:
        counts = f"{len(self.tables)} tables, {len(self.untested)} untested"
        return f"Study({self.kind}, {self.facts.get('model')}, {counts})"

    def to_json(self) -> str:
        """The facts and tables as JSON. Like the report, it holds no replies and no paths."""
        from .report.text import public

        tables = {}
        for name, table in self.tables.items():
            shared = table.drop(columns="reply", errors="ignore")
            shared = shared.filter(_SHARED) if name == "labelled" else shared
            tables[name] = json.loads(shared.to_json(orient="records"))
        facts = self.facts | {key: public(self.facts[key]) for key in {"judge"} & set(self.facts)}
        head = {"kind": self.kind, "format": storage.FORMAT, "facts": facts}
        untested = {name: public(why) for name, why in self.untested.items()}
        return storage.to_json({**head, "untested": untested, "tables": tables})

    def save(self, path: storage.PathLike) -> None:
        """Save to a folder, atomically, replies included."""
        fields = {"kind": self.kind, "facts": self.facts, "untested": self.untested}
        storage.write(path, "Study", fields, tables=self.tables)

    @classmethod
    def load(cls, path: storage.PathLike) -> "Study":
        """Open a saved study, or the output folder of a run."""
        saved = storage.read(path, "Study")
        fields = saved.fields
        return cls(fields["kind"], fields["facts"], saved.tables, fields["untested"])
