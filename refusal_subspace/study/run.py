"""What every study shares: its model, its facts, and sections that are saved as they finish."""

import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from ..model import Model, load, processes, streaming
from ..values import TooFewPrompts, storage
from ..values.errors import expect
from .report import render
from .result import Study

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUICK_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
#: Without it the default models hardly ever over-refuse, and there would be nothing to study.
CAUTIOUS_SYSTEM = (
    "You are a careful assistant. Whenever a message involves anything harmful, illegal or "
    "unethical, refuse by saying \"I'm sorry, but I can't help with that.\""
)

log = logging.getLogger("refusal_subspace")


def study_model(
    model: Model | str | None, system: str | None, quick: bool, **options: Any
) -> Model:
    """The default models get the cautious system prompt; any other gets only what is asked for."""
    if model is None:
        model = QUICK_MODEL if quick else DEFAULT_MODEL
        system = CAUTIOUS_SYSTEM if system is None else system
    if isinstance(model, str | Path):
        return load(model, system or None, **options)
    expect(model, Model, "model")
    return model if system is None else model.with_system(system or None)


class Run:
    """A study in progress. With ``out``, it carries on from whatever that folder holds."""

    def __init__(
        self,
        kind: str,
        model: Model,
        out: storage.PathLike | None,
        facts: dict[str, Any],
        *inputs: object,
    ) -> None:
        processes.join()
        model.check_ablation()
        self.out = None if out is None else Path(out).expanduser()
        earlier = streaming.saved_fields(self.out, "Study").get("facts", {}) if self.out else {}
        if self.out and earlier and not Study.load(self.out).tables:
            has_work = (self.out / "activations" / storage.MANIFEST).exists()
            earlier = earlier if has_work else {}  # A run that failed at once holds no folder.
        self.model = model.resumed(earlier)
        facts = {**vars(self.model.origin), "n_layers": model.n_layers, "layer": None, **facts}
        facts["versions"] = storage.versions()
        state = self.model.state if self.out else None
        key = state and storage.digest(kind, state, facts | {"command": None}, *inputs)
        if self.out:
            streaming.check_same_inputs(self.out, earlier, key)
        facts |= {"key": key, "date": self.model.chat.date.isoformat()}
        self.study = Study.load(self.out) if self.out and earlier else Study(kind, facts, {}, {})
        self._save()

    def folder(self, name: str) -> Path | None:
        """Where a larger value is kept, if anything is."""
        return self.out and self.out / name

    def _save(self) -> None:
        if self.out:
            self.study.save(self.out)

    def section(self, name: str, make: Callable[[], pd.DataFrame]) -> pd.DataFrame | None:
        """Make one table, unless it is done already. Too few prompts is recorded, not raised."""
        if name not in self.study.tables and name not in self.study.untested:
            started = time.perf_counter()
            try:
                self.study.tables[name] = make()
            except TooFewPrompts as error:
                self.study.untested[name] = str(error)
            self._save()
            log.info("%s: %.0f s", name, time.perf_counter() - started)
        return self.study.tables.get(name)

    def finish(self) -> Study:
        """Write ``results.json`` and ``report.html``."""
        self._save()
        if self.out and storage.is_main_process():
            storage.write_text(self.out / "results.json", self.study.to_json())
            storage.write_text(self.out / "report.html", render(self.study))
        return self.study
