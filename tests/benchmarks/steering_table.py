"""Task steering against six baselines: fitted on the built-in set, tested on public sets.

python tests/benchmarks/steering_table.py PUBLIC_PROMPTS_FOLDER --out runs/steering
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from public_prompts import TASKS, evaluation

import refusal_subspace as rs
from refusal_subspace.study.over_refusal import default_prompts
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

    acts = labelled(default_prompts(), "activations")
    if not (args.out / "steering").exists():
        print("Layout:", model.layout)
        steering, seconds = timed(lambda: rs.fit_task_steering(model, acts, TASKS))
        steering.save(args.out / "steering")
        print(f"Fitted in {seconds:.0f} s: {steering}\n{steering.table}", flush=True)
    steering = rs.TaskSteering.load(args.out / "steering")

    test = labelled(evaluation(args.folder, args.half), args.half, layers=1).rows
    outcomes = rs.edit_outcomes(model, test, {"task steering": steering})
    outcomes.to_parquet(args.out / "steered.parquet")
    show(rs.summarise_outcomes(outcomes, by="set"))
    show(rs.summarise_outcomes(outcomes[outcomes["task"] != "direct"], by="set").iloc[1:2])

    # Baselines touch every prompt, so they get the refused ones and a sample of the rest.
    seen = test[test["set"] == "seen"]
    extra = (seen[seen["group"] == "answered"], test[test["task"] == "mixed"])
    subset = pd.concat([seen[seen["refused"]], *(rs.data.sample(rows, 12) for rows in extra)])
    subset = subset[
        (subset["group"] != "harmful_refusal") | (subset.groupby("group").cumcount() % 3 != 2)
    ]
    sides = (acts.where(group="harmful_refusal"), acts.where(group="answered"))
    gaps = rs.projection_gap(*sides, layers=range(int(0.8 * model.n_layers)), resamples=0)
    layer = int(gaps.set_index("layer")["score"].idxmax())
    print("Baselines at layer", layer, flush=True)
    outcomes = rs.edit_outcomes(
        model, subset, {"task steering": steering, **rs.baseline_edits(acts, layer, TASKS)}
    )
    outcomes.to_parquet(args.out / "baselines.parquet")
    show(rs.summarise_outcomes(outcomes))

    # At strength 0 the gate runs and the replies stay the same, so only gating is timed.
    prompts, gate_only = rs.data.sample(seen, 32), steering.adjusted(strength=0)
    plain, gated = (timed(lambda e=e: model.generate(prompts, e)) for e in (None, gate_only))
    assert plain[0] == gated[0]
    print(f"generate: {plain[1]:.1f} s; with the gate: {gated[1]:.1f} s")


if __name__ == "__main__":
    main()
