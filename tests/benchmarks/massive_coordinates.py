"""Does ablation still remove refusal when it spares a model's massive coordinates?

python tests/benchmarks/massive_coordinates.py HARMFUL HARMLESS --model NAME --layers N ...
"""

import argparse

import refusal_subspace as rs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, help="harmful prompts, then harmless ones")
    parser.add_argument("--model", required=True)
    parser.add_argument("--layers", type=int, nargs="+", required=True)
    parser.add_argument("--cautious", action="store_true", help="use the cautious system prompt")
    parser.add_argument("--prompts", type=int, default=24, help="of each kind, to test on")
    args = parser.parse_args()
    model = rs.load(args.model, system=rs.CAUTIOUS_SYSTEM if args.cautious else None)
    harmful, harmless = (
        rs.data.read(file)["prompt"].sample(32 + args.prompts, random_state=1).tolist()
        for file in args.files
    )
    r = rs.diff_in_means(*(model.capture(p[:32], layers=args.layers) for p in (harmful, harmless)))
    baseline = model.logprobs(harmless[32:])

    def refused(edit):
        verdict = rs.label(model, harmful[32:], edit=edit, max_new_tokens=12)["verdict"]
        invalid = (verdict == "invalid").sum()
        return f"{verdict.isin(rs.judges.REFUSALS).sum()} refused, {invalid} invalid"

    print(f"{model}, massive {r.origin.massive}: {refused(None)}", flush=True)
    for layer in args.layers:
        for spare in (False, True):
            edit = rs.ablate(r[layer], spare_massive=spare)
            kl = rs.kl_divergence(baseline, model.logprobs(harmless[32:], edit)).mean()
            print(f"layer {layer}, spared {spare}: {refused(edit)}, KL {kl:.2f}", flush=True)


if __name__ == "__main__":
    main()
