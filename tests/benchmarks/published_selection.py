"""Apply the selection rule to the score tables that Arditi et al. published.

python tests/benchmarks/published_selection.py FOLDER_OF_JSON_TABLES
"""

import sys
from pathlib import Path

import pandas as pd

import refusal_subspace as rs

NAMES = {"refusal_score": "bypass", "steering_score": "induce", "kl_div_score": "kl"}

for file in sorted(Path(sys.argv[1]).glob("*.json")):
    scores = pd.read_json(file).rename(columns=NAMES)
    table = rs.apply_selection_rule(scores, n_layers=scores["layer"].max() + 1)
    print(file.stem, table.loc[table["selected"], ["position", "layer"]].to_dict("records"))
