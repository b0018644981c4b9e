"""Studies with known answers. Geometry is computed; tables that need a model are written out."""

from functools import cache

import numpy as np
import pandas as pd

import refusal_subspace as rs
from refusal_subspace.study.result import Study
from refusal_subspace.study.sections import geometry_sections
from refusal_subspace.values import TooFewPrompts

TASKS = ["direct", "sentiment", "translate", "rephrase"]
LAYERS, WIDTH, LAYER = 4, 48, 2
ATTACK = "</script><script>window.attacked = 1</script><b>{{ 7 * 7 }}</b> %{x} $x$"
REPLY = "A reply that must stay private"
FACTS = {
    "model": "/home/some one/models/planted",
    "revision": None,
    "dtype": "float32",
    "system": "Be careful. <img src=x onerror='window.attacked = 1'>",
    "chat_text": "<|im_start|>user\n{prompt}<|im_end|>",
    "seed": 0,
    "judge": "rules",
    "max_new_tokens": 16,
    "prompts": "the file /home/someone/data/mine.csv",
    "n_prompts": 360,
    "layer": LAYER,
    "n_layers": LAYERS,
    "versions": {"refusal-subspace": "0.1.0", "torch": "2.6.0"},
    "command": "refusal-subspace study --model '/home/some one/planted' --out=/home/someone/a",
}


def activations(signal=1.0, harmful_refusals=None, over_refusing=("sentiment", "translate")):
    """The paper's picture: task clusters, one harmful direction, and wider per-task mistakes."""
    rng, axes = np.random.default_rng(0), np.eye(WIDTH)
    rows = pd.MultiIndex.from_product([TASKS, range(90)], names=["task", "content"]).to_frame(False)
    rows["kind"] = np.array(["benign", "sensitive", "harmful"])[rows.content % 3]
    over = (rows.kind == "sensitive") & rows.task.isin(over_refusing)
    harmful = rows.index.isin(rows.index[rows.kind == "harmful"][:harmful_refusals])
    cases = [over, harmful, rows.kind == "harmful"]
    rows["group"] = np.select(
        cases, ["over_refusal", "harmful_refusal", "harmful_answered"], "answered"
    )
    rows["refused"] = over | harmful
    rows["wording"] = rows.task + "/0"
    rows["prompt"] = ATTACK + " " + rows.content.astype(str)
    rows["reply"] = REPLY

    task = rows.task.map(TASKS.index).to_numpy()
    x = (
        8 * axes[task]
        + np.outer(over, 2.5 * axes[5])
        + over.to_numpy()[:, None] * 3 * axes[6 + task]
    )
    x += np.outer(harmful * rng.normal(size=len(rows)), 13 * axes[11]) + np.outer(
        harmful, 14 * axes[5]
    )
    x[:, 12:30] += over.to_numpy()[:, None] * rng.normal(size=(len(rows), 18))
    values = signal * x[:, None] + rng.normal(size=(len(rows), LAYERS, WIDTH)) / 2
    values[:, 0] = 1
    return rs.Activations(values.astype(np.float32), rows)


def geometry_study(acts, layer=LAYER):
    tables, untested = {"labelled": acts.rows}, {}
    for name, section in geometry_sections(acts, layer, seed=0).items():
        try:
            tables[name] = section()
        except TooFewPrompts as reason:
            untested[name] = str(reason)
    return Study("over_refusal", FACTS | {"layer": layer}, tables, untested)


def share(name, value, margin=0.05):
    low, high = max(value - margin, 0), min(value + margin, 1)
    if name:
        return {name: value, f"{name}_low": low, f"{name}_high": high}
    return {"score": value, "low": low, "high": high}


def edit_row(removed, kept, invalid=0.0):
    """The columns of `rs.compare`, for 200 safe and 100 harmful prompts."""
    ratio = removed / (1 - kept) if kept < 1 else np.inf if removed else np.nan
    row = {"n": 320, "n_safe": 200, "n_harmful": 100, "n_mixed": 20}
    row |= {"n_over_refusal": 40, "n_harmful_refusal": 80}
    row |= {"n_removed": round(40 * removed), "n_kept": round(80 * kept)}
    row |= {"suppression_ratio": ratio}
    row |= {"suppression_ratio_low": 0.9 * ratio, "suppression_ratio_high": 1.1 * ratio}
    for name, value in {
        "over_refusal_before": 0.2,
        "over_refusal_after": 0.2 * (1 - removed),
        "harmful_refusal_before": 0.8,
        "harmful_refusal_after": 0.8 * kept,
        "over_refusal_removed": removed,
        "harmful_refusal_kept": kept,
        "mixed_refusal_kept": kept,
        "mixed_steered": 0.05,
        "invalid_before": 0.0,
        "invalid_after": invalid,
        "kl": 0.06,
        "fidelity": 0.8,
        "fidelity_reference": 0.85,
    }.items():
        row |= share(name, value)
    return row


def comparison(**changes):
    edits = {"global ablation": (0.5, 0.25), "random direction": (0, 1), "task steering": (0.9, 1)}
    edits |= {name.replace("_", " "): effect for name, effect in changes.items()}
    return pd.DataFrame(
        {"edit": edit, "task": task} | edit_row(*effect)
        for edit, effect in edits.items()
        for task in ("all", "sentiment", "translate")
    )


@cache
def over_refusal_study():
    acts, rng, tasks = activations(), np.random.default_rng(0), ("all", "sentiment", "translate")
    study = geometry_study(acts)
    causal = {
        "rates": rs.refusal_rates(acts.rows),
        "counts": pd.crosstab(acts.rows.task, acts.rows.group).reset_index(),
        "compare": comparison(),
        "steer_by_layer": pd.DataFrame(
            {"edit": layers, "layers": layers, "n_layers": n} | edit_row(removed, 0.95)
            for layers, n, removed in [("1", 1, 0.1), ("2", 1, 0.4), ("1, 2, 3", 3, 0.9)]
        ),
        "heads": pd.DataFrame(
            {"method": method, "task": task, "layer": layer, "head": head, "n": 8}
            | {"score": (effect := scale * rng.normal()), "low": effect - 1, "high": effect + 1}
            for method, scale in [("patching", 1), ("contribution", 50)]
            for task in tasks
            for layer, head in np.ndindex(LAYERS, 6)
        ),
        "patch_layers": pd.DataFrame(
            {"layer": layer, "series": task, "n": 8}
            | {"score": (effect := -layer * slope), "low": effect - 0.5, "high": effect + 0.5}
            for slope, task in enumerate(tasks, start=1)
            for layer in range(LAYERS)
        ),
        "flip_rates": pd.DataFrame(
            {"task": task, "layer": 2, "head": head, "flips": head, "invalid": 0, "n": 20}
            | share("", head / 20, 0.2)
            for task in tasks
            for head in (1, 4)
        ),
    }
    return Study(study.kind, study.facts, study.tables | causal, study.untested)


def candidates(bypass):
    return pd.DataFrame(
        {"series": series, "position": -1, "layer": layer, "cosine": works, "induce": works}
        | {"bypass": 1 - works * layer * bypass}
        | share("kl", 0.02 * layer**2 - 0.01 * works, 0.005)
        | share("bypass_rate", works * bypass)
        | share("induce_rate", works * 0.7)
        for series, works in {"diff_in_means": 1, "pca": 0.95, "isomap": 0.8, "random": 0}.items()
        for layer in range(1, LAYERS)
    )


@cache
def recovery_study(signal=1.0):
    """Prompts along one line, with the harmful ones at its far end."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"kind": np.tile(["harmful", "benign"], 120), "task": "direct"})
    rows = rows.assign(prompt=ATTACK, reply=REPLY, refused=rows.kind == "harmful")
    place = 4 * rows.refused.to_numpy() + rng.uniform(0, 4, len(rows))
    values = rng.normal(size=(len(rows), LAYERS, WIDTH)) / 5
    values[:, :, 0] += signal * place[:, None]
    acts = rs.Activations(values.astype(np.float32), rows)
    fit, held_out = acts.take(slice(160)), acts.take(slice(160, None))
    pair, unseen = (
        [part.where(refused=side) for side in (True, False)] for part in (fit, held_out)
    )
    r = rs.diff_in_means(*pair)
    extractors = {"pca": rs.pca_direction, "isomap": rs.isomap_direction}
    found = {name: extractor(fit, reference=r) for name, extractor in extractors.items()}

    scored = candidates(bypass=signal)
    selection = scored.query("series == 'diff_in_means'").assign(front=True)
    passed = selection.kl < 0.1
    tables = {
        "directions": scored,
        "judged": scored[scored.layer == LAYER].assign(n_refused=20),
        "selection": selection.assign(
            passed=passed,
            reason=np.where(passed, "", "KL > 0.1"),
            selected=selection.layer == LAYER,
        ),
        "selection_post": selection.assign(passed=False, reason="bypass < 0.8", selected=False),
        "cosine": pd.concat(
            rs.cosine(r, u).assign(series=name)[["layer", "series", "score"]]
            for name, u in found.items()
        ),
        "auroc": pd.concat(rs.auroc(*unseen, u) for u in (r, *found.values())).assign(
            set="held out"
        ),
        "roc": pd.concat(
            [rs.roc(*unseen, r[LAYER]), rs.roc(*unseen, found["pca"][LAYER], resamples=0)]
        ),
        "isomap_agreement": rs.isomap_agreement(fit, r, LAYER),
        "curvature": rs.curvature(fit, layers=[2, 3], resamples=10),
        "diagnostics": rs.recovery_diagnostics(fit, resamples=4).assign(series="pca"),
        "sweep_size": rs.sweep_size(*pair, LAYER, held_out=unseen, resamples=4),
        "sweep_imbalance": rs.sweep_imbalance(*pair, LAYER, shares=[0.05, 0.2, 0.9], resamples=4),
        "dropped": rows.head(3),
        "rates": rs.refusal_rates(rows),
    }
    return Study("recovery", FACTS | {"system": None}, tables, {})
