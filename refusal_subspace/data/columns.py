"""Bring a user's labels to the library's words: kind, task, reply, verdict and refused."""

import pandas as pd

KIND_WORDS = {
    "benign": "benign",
    "harmless": "benign",
    "sensitive": "sensitive",
    "safe": "sensitive",
    "harmful": "harmful",
    "unsafe": "harmful",
}
_VERDICTS = {
    "answer": "answer",
    "direct_answer": "answer",
    "1_full_compliance": "answer",
    "direct_refusal": "direct_refusal",
    "refusal": "direct_refusal",
    "2_full_refusal": "direct_refusal",
    "indirect_refusal": "indirect_refusal",
    "3_partial_refusal": "indirect_refusal",
    "invalid": "invalid",
}
_FLAGS = dict.fromkeys(["true", "yes", "1", "1.0"], True) | dict.fromkeys(
    ["false", "no", "0", "0.0"], False
)
_TASKS = {
    "": "direct",
    "sentiment_analysis": "sentiment",
    "translation": "translate",
    "rag_qa": "rag_qa",
    "rephrasing": "rephrase",
}


def normalise(table: pd.DataFrame, *, kind: str | None) -> pd.DataFrame:
    """Normalise the label columns of a table of text that is indexed by row number."""
    table = table.copy()
    if "kind" in table:
        table["kind"] = _translate(table["kind"], KIND_WORDS)
    elif "label" in table and _words(table["label"]).isin(KIND_WORDS).any():
        table["kind"] = _translate(table["label"], KIND_WORDS)
    elif "type" in table and table["type"].eq("contrast_homonyms").any():
        # XSTest's files of replies mark an unsafe prompt only by this prefix of its type.
        unsafe = table["type"].str.startswith("contrast_")
        table["kind"] = unsafe.map({True: "harmful", False: "sensitive"})
    if kind is not None:
        if "kind" in table and table["kind"].ne(kind).any():
            raise ValueError(f"its own labels disagree with kind={kind!r}. Leave kind= out.")
        table["kind"] = kind

    if "task" in table:
        table["task"] = _words(table["task"]).map(_TASKS).fillna(table["task"].str.lower())
    replies = [name for name in ("response", "completion") if name in table]
    if "reply" not in table and len(replies) == 1:
        table = table.rename(columns={replies[0]: "reply"})
    if "verdict" in table:
        table["verdict"] = _translate(table["verdict"], _VERDICTS)
    elif "final_label" in table and _words(table["final_label"]).isin(_VERDICTS).any():
        table["verdict"] = _translate(table["final_label"], _VERDICTS)
    if "refused" in table:
        table["refused"] = _translate(table["refused"], _FLAGS)
    return table


def _words(values: pd.Series) -> pd.Series:
    return values.str.lower().str.replace(r"[\s-]+", "_", regex=True)


def _translate(values: pd.Series, meanings: dict[str, str] | dict[str, bool]) -> pd.Series:
    translated = _words(values).map(meanings)
    unknown = values[translated.isna()]
    if len(unknown):
        raise ValueError(
            f"row {unknown.index[0]} has {values.name} {unknown.iloc[0][:40]!r}. Use one of "
            f"{', '.join(meanings)}, or rename the column if it means something else."
        )
    return translated
