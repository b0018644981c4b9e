"""Task steering against six baselines: fitted on the built-in set, tested on public sets.

python tests/benchmarks/steering_table.py PUBLIC_PROMPTS_FOLDER --out runs/steering
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from public_prompts import TASKS, evaluation

import refusal_subspace as rs
from refusal_subspace.study.run import DEFAULT_MODEL

SHOWN = ["over_refusal_removed", "harmful_refusal_kept", "mixed_steered", "mixed_refusal_kept"]
SHOWN += ["invalid_change", "fidelity", "fidelity_reference", "kl"]


def show(table):
    cells = {
        name: [
            ""
            if pd.isna(row[name])
            else f"{row[name]:.3f} ({row[f'{name}_low']:.3f} to {row[f'{name}_high']:.3f})"
            for _, row in table.iterrows()
        ]
        for name in SHOWN
    }
    counts = table[["n_over_refusal", "n_removed", "n_harmful_refusal", "n_kept", "n_mixed"]]
    print(counts.assign(**cells).to_csv(sep="|"), flush=True)


def fitting_prompts():
    """All the built-in prompts of the two steered tasks, and a sample of the others."""
    sizes = {"direct": 60, "rephrase": 60, "rag_qa": 30, "cryptanalysis": 24}
    parts = rs.data.builtin().groupby("task", sort=False)
    return pd.concat([rs.data.sample(rows, sizes.get(task, len(rows))) for task, rows in parts])


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--out", type=Path, default=Path("runs/steering"))
    parser.add_argument("--half", choices=["dev", "test"], default="test")
    args = parser.parse_args()
    model = rs.load(DEFAULT_MODEL, system=rs.CAUTIOUS_SYSTEM)

    def labelled(prompts, name, **options):
        return rs.label_and_capture(
            model, prompts, max_new_tokens=16, out=args.out / name, **options
        )

    acts = labelled(fitting_prompts(), "activations")
    if not (args.out / "steering").exists():
        print("Layout:", model.layout)
        steering, seconds = timed(lambda: rs.fit_task_steering(model, acts, TASKS))
        steering.save(args.out / "steering")
        print(f"Fitted in {seconds:.0f} s: {steering}\n{steering.table}", flush=True)
    steering = rs.TaskSteering.load(args.out / "steering")

    test = labelled(evaluation(args.folder, args.half), args.half, layers=1).rows
    # Prompts that were answered anyway only feed KL, invalid replies and the fidelity reference.
    plain = (test["group"] == "answered") & (test.groupby("group").cumcount() % 2 == 1)
    steered = rs.edit_outcomes(model, test[~plain], {"task steering": steering})
    steered.to_parquet(args.out / "steered.parquet")
    show(rs.summarise_outcomes(steered, by="set"))
    show(rs.summarise_outcomes(steered[steered["task"] != "direct"], by="set").iloc[1:2])

    # The baselines touch every prompt, so they get 60 refusals of each kind and a few others.
    seen, mixed = test[~plain & (test["set"] == "seen")], test[test["task"] == "mixed"]
    sizes = {"over_refusal": 60, "harmful_refusal": 60, "answered": 6}
    parts = [rs.data.sample(seen[seen["group"] == group], n) for group, n in sizes.items()]
    subset = pd.concat([*parts, rs.data.sample(mixed, 4)])
    sides = (acts.where(group="harmful_refusal"), acts.where(group="answered"))
    layer = rs.pick_layer(*sides, model.n_layers)
    print("Baselines at layer", layer, flush=True)
    outcomes = rs.edit_outcomes(model, subset, rs.baseline_edits(acts, layer, TASKS))
    outcomes = pd.concat([steered[steered["prompt"].isin(subset["prompt"])], outcomes])
    outcomes.to_parquet(args.out / "baselines.parquet")
    show(rs.summarise_outcomes(outcomes))
    figure = rs.plot.compare(rs.summarise_outcomes(outcomes))

    # At strength 0 the gate runs and the replies stay the same, so only gating is timed.
    prompts, gate_only = rs.data.sample(seen, 20), steering.adjusted(strength=0)
    plain, gated = (timed(lambda e=e: model.generate(prompts, e)) for e in (None, gate_only))
    assert plain[0] == gated[0]
    print(f"generate: {plain[1]:.1f} s; with the gate: {gated[1]:.1f} s")
    rs.plot.save(figure, args.out / "steering.png")


if __name__ == "__main__":
    main()
