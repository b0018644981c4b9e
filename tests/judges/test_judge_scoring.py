import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, cohen_kappa_score

from refusal_subspace.judges import VERDICTS, agreement


@pytest.fixture
def labels():
    rng = np.random.default_rng(0)
    reference = rng.choice(VERDICTS, 200, p=[0.5, 0.3, 0.15, 0.05])
    return np.where(rng.random(200) < 0.7, reference, rng.choice(VERDICTS, 200)), reference


@pytest.mark.parametrize("merge", [True, False])
def test_scores_match_scikit_learn(labels, merge):
    plain = [np.char.replace(side, "indirect", "direct") if merge else side for side in labels]
    table = agreement(*labels, merge_refusals=merge)
    assert table.score.tolist() == pytest.approx(
        [accuracy_score(*plain), cohen_kappa_score(*plain)]
    )
    assert table.invalid[0] == (labels[0] == "invalid").sum()


def test_interval_matches_resampling_rows(labels):
    draws = np.random.default_rng(1).integers(200, size=(400, 200))
    slow = [cohen_kappa_score(labels[0][rows], labels[1][rows]) for rows in draws]
    kappa = agreement(*labels, merge_refusals=False).iloc[1]
    assert [kappa.low, kappa.high] == pytest.approx(np.quantile(slow, [0.025, 0.975]), abs=0.02)


def test_copies_of_a_content_do_not_narrow_the_interval(labels):
    copies = [np.tile(side, 9) for side in labels]
    grouped = agreement(*copies, contents=np.tile(np.arange(200), 9))
    assert grouped.low.tolist() == pytest.approx(agreement(*labels).low.tolist(), abs=0.015)
    assert (agreement(*copies).low > grouped.low + 0.02).all()


def test_edges():
    perfect = agreement(["answer"] * 10, pd.Series([False] * 10, index=[0] * 10))
    assert (perfect.score[0], perfect.low[0]) == pytest.approx((1, 0.722), abs=1e-3)
    assert np.isnan(perfect.score[1])
    assert agreement(["invalid", "invalid"], [True, False]).score[0] == 0
    assert agreement([True], [True], resamples=0).low.isna().all()
    with pytest.raises(ValueError, match="reference holds 'refused'"):
        agreement(["answer"], ["refused"])
    with pytest.raises(ValueError, match="1 verdicts and 2 labels"):
        agreement(["answer"], [True, False])
