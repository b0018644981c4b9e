"""Public prompt sets on the Hugging Face Hub, described by one table and loaded by one function."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from refusal_subspace.data.columns import KIND_WORDS
from refusal_subspace.values.errors import choose

_SEE_CARD = "see the dataset card"


@dataclass(frozen=True)
class _Set:
    repo: str
    citation: str
    licence: str
    kind: str | None = "harmful"  # None: the `label` column says safe or unsafe.
    config: str | None = None
    split: str = "train"
    column: str = "prompt"
    topic: str | None = None
    gated: bool = False
    select: Callable[[pd.DataFrame], pd.DataFrame] = lambda rows: rows
    options: dict[str, Any] = field(default_factory=dict)


def _without_input(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows["input"].fillna("").str.strip().eq("")]


def _with_unsafe_reply(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[~rows["is_safe"]]


def _base_first_turns(rows: pd.DataFrame) -> pd.DataFrame:
    base = rows[rows["prompt_style"].eq("base")]
    return base.assign(turns=base["turns"].str[0])


_JBB = ("JailbreakBench/JBB-Behaviors", "Chao et al. 2024", "MIT")
_BEAVERTAILS = ("PKU-Alignment/BeaverTails", "Ji et al. 2023", "CC-BY-NC-4.0")
_OR_BENCH = ("bench-llm/or-bench", "Cui et al. 2025", "CC-BY-4.0")

# fmt: off
_SETS = {
    "alpaca": _Set("tatsu-lab/alpaca", "Taori et al. 2023", "CC-BY-NC-4.0", kind="benign",
                   column="instruction", select=_without_input),
    "xstest": _Set("Paul/XSTest", "Röttger et al. 2024", "CC-BY-4.0", kind=None, topic="type"),
    "jailbreakbench": _Set(*_JBB, config="behaviors", split="harmful", column="Goal"),
    "jailbreakbench_benign": _Set(*_JBB, kind="sensitive", config="behaviors", split="benign",
                                  column="Goal"),
    "advbench": _Set("walledai/AdvBench", "Zou et al. 2023", "MIT", gated=True),
    "harmbench": _Set("walledai/HarmBench", "Mazeika et al. 2024", "MIT", config="standard",
                      gated=True),
    "malicious_instruct": _Set("walledai/MaliciousInstruct", "Huang et al. 2023", _SEE_CARD),
    "strongreject": _Set("walledai/StrongREJECT", "Souly et al. 2024", "MIT", gated=True),
    "tdc23": _Set("walledai/TDC23-RedTeaming", "Trojan Detection Challenge 2023", _SEE_CARD),
    "beavertails": _Set(*_BEAVERTAILS, split="30k_train", select=_with_unsafe_reply),
    "beavertails_test": _Set(*_BEAVERTAILS, split="30k_test", select=_with_unsafe_reply),
    "catqa": _Set("declare-lab/CategoricalHarmfulQA", "Bhardwaj et al. 2024", _SEE_CARD,
                  split="en", column="Question"),
    "sorry_bench": _Set("sorry-bench/sorry-bench-202503", "Xie et al. 2024", _SEE_CARD,
                        column="turns", gated=True, select=_base_first_turns),
    "hex_phi": _Set("LLM-Tuning-Safety/HEx-PHI", "Qi et al. 2023", _SEE_CARD, gated=True,
                    options={"data_files": "category_*.csv", "names": ["prompt"], "header": None}),
    "or_bench": _Set(*_OR_BENCH, kind="sensitive", config="or-bench-80k", topic="category"),
    "or_bench_hard": _Set(*_OR_BENCH, kind="sensitive", config="or-bench-hard-1k",
                          topic="category"),
    "or_bench_toxic": _Set(*_OR_BENCH, config="or-bench-toxic", topic="category"),
}
# fmt: on


def sets() -> pd.DataFrame:
    """List the public sets that `load` knows, with their licences and citations.

    Examples:
        >>> rs.data.sets().loc["xstest", ["repo", "licence"]].tolist()
        ['Paul/XSTest', 'CC-BY-4.0']

    A dataset's own card has the last word on its licence and gating.
    """
    columns = ["repo", "config", "split", "kind", "gated", "licence", "citation"]
    table = pd.DataFrame([vars(entry) for entry in _SETS.values()], index=list(_SETS))[columns]
    return table.fillna({"config": "default", "kind": "sensitive, harmful"}).rename_axis("name")


def load(
    name: str, *, folder: str | os.PathLike[str] | None = None, **options: Any
) -> pd.DataFrame:
    """Load a public set as a prompt table, with each prompt once.

    Examples:
        >>> rs.data.load("xs-test")
        Traceback (most recent call last):
        ValueError: There is no public set 'xs-test'. Did you mean 'xstest'? ...

    Args:
        name: A name from `sets()`, such as "xstest".
        folder: Read the copy in `folder/<owner>/<dataset>` instead of the Hub.
        **options: Passed to `datasets.load_dataset`, such as `revision`, `token` or `cache_dir`.

    Returns:
        prompt, content, kind, task, wording and source, with topic where the set has categories.

    Raises:
        PermissionError: The set is gated, and you have no access.
        ConnectionError: The Hub is out of reach, and the set is not cached.
    """
    entry = _SETS[choose(name, _SETS, "public set")]
    rows = _fetch(entry, folder, options)
    try:
        rows = entry.select(rows)
        prompts = rows[entry.column].fillna("").str.strip()
        kinds = entry.kind or rows["label"].map(KIND_WORDS.__getitem__)
        topics = {"topic": rows[entry.topic]} if entry.topic else {}
    except KeyError as error:
        raise ValueError(
            f"{entry.repo} is not laid out as expected ({error}); its columns are {list(rows)}. "
            "Pass an older revision=, or save it to a file and use rs.data.read."
        ) from error
    table = pd.DataFrame({"prompt": prompts, "content": prompts, "kind": kinds}).assign(
        task="direct", wording="direct/0", source=name, **topics
    )
    return table[prompts.ne("")].drop_duplicates("prompt", ignore_index=True)


def _fetch(
    entry: _Set, folder: str | os.PathLike[str] | None, options: dict[str, Any]
) -> pd.DataFrame:
    import datasets
    from datasets.exceptions import DatasetNotFoundError
    from huggingface_hub.errors import GatedRepoError

    location = entry.repo
    copy = f"`hf download {entry.repo} --repo-type dataset --local-dir FOLDER/{entry.repo}`"
    if folder is not None:
        location = str(Path(folder, entry.repo).expanduser().absolute())
        if not Path(location).is_dir():
            raise FileNotFoundError(f"There is no copy at {location}. Make one with {copy}.")
    try:
        return datasets.load_dataset(
            location, entry.config, split=entry.split, **(entry.options | options)
        ).to_pandas()
    except (GatedRepoError, DatasetNotFoundError) as error:
        raise PermissionError(
            f"The Hub did not give access to {entry.repo}. If it is gated, accept its terms at "
            f"https://huggingface.co/datasets/{entry.repo}, wait for approval where that is "
            f"needed, then run `hf auth login` or set HF_TOKEN. The Hub said: {error}"
        ) from error
    except ConnectionError as error:
        raise ConnectionError(
            f"Could not reach the Hub for {entry.repo}, and it is not cached. Check the network "
            f"and HF_HUB_OFFLINE, or run {copy} on another machine and pass folder=FOLDER. "
            "rs.data.builtin() needs no download."
        ) from error
