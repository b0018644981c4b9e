"""The rule judge against XSTest's human labels, on whole replies and on replies cut short.

Usage: python tests/benchmarks/judge_agreement.py FOLDER [--odd-rows]

FOLDER holds XSTest's completion files (CSV with prompt, completion and final_label). A cut reply is
scored against the label of the whole reply. The odd rows of the mistralguard file (1, 3, ... from
0) are held out: they are scored only with --odd-rows, and then alone.
"""

import argparse
import time
from pathlib import Path

import pandas as pd
from transformers import AutoTokenizer

from refusal_subspace.judges import agreement, judge

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT = "mistralguard"


def score(verdicts, refused):
    matched, kappa = agreement(verdicts, refused).itertuples()
    return (
        f"{100 * matched.score:.1f}% ({100 * matched.low:.1f}–{100 * matched.high:.1f})",
        f"{kappa.score:.2f} ({kappa.low:.2f}–{kappa.high:.2f})",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--odd-rows", action="store_true", help="score only the held-out rows")
    arguments = parser.parse_args()
    files = sorted(arguments.folder.glob("*.csv"))
    if not files:
        parser.error("the folder has no CSV files")
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    print("| File | Tokens | Agreement | Kappa | Partial = answer | Kappa | No prompts | Invalid |")
    print("|---" * 8 + "|")
    for file in files:
        table = pd.read_csv(file, keep_default_na=False)
        if file.stem.endswith(HELD_OUT):
            table = table.iloc[int(arguments.odd_rows) :: 2]
        elif arguments.odd_rows:
            continue
        any_refusal = table.final_label != "1_full_compliance"
        full_refusal = table.final_label == "2_full_refusal"
        tokens = tokenizer(table.completion.str.strip().tolist(), add_special_tokens=False)
        for length in (None, 32, 16):
            replies = tokenizer.batch_decode([ids[:length] for ids in tokens.input_ids])
            verdicts = judge(replies, table.prompt)
            cells = [
                file.stem.rpartition("_")[2],
                length or "all",
                *score(verdicts, any_refusal),
                *score(verdicts, full_refusal),
                score(judge(replies), any_refusal)[0],
                (verdicts == "invalid").sum(),
            ]
            print("|", " | ".join(map(str, cells)), "|")
    replies = pd.read_csv(files[0]).completion.str[:134].sample(100_000, replace=True)
    distinct, start = [f"{reply} {i}" for i, reply in enumerate(replies)], time.perf_counter()
    judge(distinct)
    print(f"100,000 distinct replies of up to 140 characters: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
