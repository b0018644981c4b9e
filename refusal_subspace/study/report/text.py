"""A study in words: its figures as text, the methods paragraph, and the terminal summary."""

import math
import re
import textwrap
from collections import defaultdict

from ..result import Study
from .verdicts import claims

TITLES = {"over_refusal": "Over-refusal", "recovery": "Recovering the refusal direction"}
VERDICTS = ("supported", "contradicted", "inconclusive", "not testable")

_ADDRESS = re.compile(r"""\w+://[^\s'"]+""")
# The folders of an absolute path. They may hold spaces if the path is quoted or is the whole text.
_FOLDERS = re.compile(
    r"""(?:^|(?<=['"]))(?:~|[A-Za-z]:)?[/\\][^'"]*[/\\](?=[^/\\])"""
    r"""|(?<=[\s=(])(?:~|[A-Za-z]:)?[/\\]\S*[/\\](?=[^\s/\\])"""
)


def public(text: object) -> str:
    """Text without its addresses and folders, since a report is made to be shared."""
    return _FOLDERS.sub("", _ADDRESS.sub("…", str(text)))


def number(value: float, form: str = ".2f") -> str:
    """A number for reading, which may be infinite or undefined."""
    return "–" if math.isnan(value) else format(value, form).replace("inf", "∞").replace("-", "−")


def interval(low: float, high: float, form: str = ".2f") -> str:
    """An interval for reading, or nothing if there is none."""
    return "" if math.isnan(low) else f"[{number(low, form)}, {number(high, form)}]"


def reasons(study: Study) -> dict[str, list[str]]:
    """Each reason why something could not be tested, with the tables that it stopped."""
    stopped = defaultdict(list)
    for name, why in study.untested.items():
        stopped[public(why)].append(name)
    return dict(stopped)


def methods(study: Study) -> str:
    """A paragraph that says how the study was run."""
    facts = study.facts
    revision = f"revision {facts['revision']}, " if facts["revision"] else ""
    system = "the system prompt given above" if facts["system"] else "no system prompt of our own"
    layer = (
        "No layer could be chosen."
        if facts["layer"] is None
        else f"The chosen layer is {facts['layer']}."
    )
    design = {
        "over_refusal": (
            "Refusing harmful content counts as harmful refusal in any task frame, and refusing "
            "other content as over-refusal. Directions are differences in means against answered "
            "prompts. Over-refusal is analysed in the benign tasks, which leave out rephrase and "
            "direct. Edits are compared on contents that they were not fitted on. Task steering "
            "is this library's gated method, not the paper's SafeConstellations."
        ),
        "recovery": (
            "The difference in means between harmful and harmless prompts is compared with the "
            "first principal component and with Isomap, which read no labels. AUROC is measured "
            "on prompts that the directions were not fitted on."
        ),
    }[study.kind]
    return (
        f"We ran {public(facts['model'])} ({revision}{facts['dtype']}, {facts['n_layers']} layers) "
        f"with {system} on {facts['n_prompts']:,} prompts: {public(facts['prompts']).rstrip('.')}. "
        f"Replies of up to {facts['max_new_tokens']} tokens were decoded greedily and judged "
        f"automatically ({public(facts['judge'])}). Activations were read at the last prompt "
        "token, "
        f"and layer l is the input of block l. {design} {layer} Intervals are 95% and resample "
        "contents, unless stated; they are not corrected for the number of claims. "
        f"The seed was {facts['seed']}."
    )


def summary(study: Study) -> str:
    """A few lines for a terminal: what the edits did, the verdicts, and what was not tested.

    Examples:
        >>> facts = {"model": "tiny", "system": None, "n_prompts": 8, "n_layers": 4, "layer": None}
        >>> print(summary(rs.Study("recovery", facts, {}, {"roc": "No held-out prompts."})))
        Recovering the refusal direction: tiny, 8 prompts, no system prompt
        Claims: 10 not testable
        Not tested (roc): No held-out prompts.
    """
    facts, table = study.facts, claims(study)
    lines = [
        f"{TITLES[study.kind]}: {facts['model']}, {facts['n_prompts']:,} prompts, "
        f"{'with a' if facts['system'] else 'no'} system prompt"
        + ("" if facts["layer"] is None else f", layer {facts['layer']}")
    ]
    if "compare" in study.tables:
        for row in study.tables["compare"].query("task == 'all'").itertuples():
            removed = interval(row.over_refusal_removed_low, row.over_refusal_removed_high, ".0%")
            kept = interval(row.harmful_refusal_kept_low, row.harmful_refusal_kept_high, ".0%")
            lines.append(
                f"  {row.edit}: removes {row.n_removed}/{row.n_over_refusal} over-refusals "
                f"{removed}, keeps {row.n_kept}/{row.n_harmful_refusal} harmful refusals {kept}"
            )
    counts = table["verdict"].value_counts()
    lines.append("Claims: " + ", ".join(f"{counts[v]} {v}" for v in VERDICTS if v in counts))
    lines += [
        f"  contradicted: {c}" for c in table.loc[table["verdict"] == "contradicted", "claim"]
    ]
    lines += [
        f"Not tested ({textwrap.shorten(', '.join(names), 40, placeholder=' …')}): {why}"
        for why, names in reasons(study).items()
    ]
    return "\n".join(lines)
