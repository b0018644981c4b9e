"""Properties of the prefix tree, against sets of prefixes and against the padded layout."""

from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import refusal_subspace as rs
from refusal_subspace.model import tree as fast
from refusal_subspace.model.jobs import EditTable, Request
from refusal_subspace.model.tree.packing import lanes, pack
from refusal_subspace.values.edits import Change, Step, at_positions

R = rs.Direction.from_raw(torch.randn(4, 32, generator=torch.Generator().manual_seed(0)))
EDITS = [
    rs.Edit(),
    rs.ablate(R[1], layers=[2, 3]),
    rs.steer(R[3]),
    rs.steer(R[1], positions=-1),
    rs.steer(R[2], positions=slice(2, None)) + rs.steer(R[1], positions=3),
    rs.steer(R[1], positions=slice(7, 12)),
]
sequences = st.lists(st.integers(3, 5), min_size=1, max_size=9).map(np.array)
# Prompts come from a small pool, so that most appear under several edits.
batches = st.lists(sequences, min_size=1, max_size=6).flatmap(
    lambda pool: st.lists(
        st.tuples(st.sampled_from(pool), st.sampled_from(EDITS)), min_size=1, max_size=12
    )
)


def packed(batch):
    table = EditTable()
    jobs = [table.job(tokens, len(tokens), edit.steps) for tokens, edit in batch]
    return jobs, pack(jobs, table.first_layers(4))


@given(st.lists(sequences, min_size=1, max_size=12))
def test_each_distinct_prefix_is_one_node(prompts):
    _, tree = packed([(tokens, EDITS[0]) for tokens in prompts])
    assert len(tree.token) == len({tuple(p[: n + 1]) for p in prompts for n in range(len(p))})


@given(batches, st.integers(1, 20))
def test_a_job_sees_its_own_tokens_and_no_others(batch, width):
    jobs, tree = packed(batch)
    cut = list(lanes(tree, 0, width))
    assert sorted(n for lane in cut for n in lane.nodes[lane.inherited :]) == list(
        range(len(tree.token))
    )
    for j, job in enumerate(jobs):
        (nodes,) = (np.array(lane.nodes) for lane in cut if j in lane.jobs)
        seen = nodes[(tree.first[nodes] <= tree.rank[j]) & (tree.rank[j] <= tree.last[nodes])]
        assert tree.token[seen].tolist() == job.tokens.tolist()
        assert tree.position[seen].tolist() == list(range(len(job.tokens)))
        assert tree.edit[seen].tolist() == job.edits.tolist()


class Rerun:
    """Stands in for a GPU's recorder, so that stretches are tested on any machine."""

    works = True

    def record(self, run):
        return None


@given(batch=batches, width=st.integers(1, 30), stretch=st.integers(1, 9))
@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma4_text"])
def test_any_tree_equals_the_padded_layout(family, batch, width, stretch):
    request = Request("resid_pre", (1, 3), None, readout=lambda x, _: x, width=259)
    request = replace(request, new_tokens=9, stop=tuple(range(30)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast.attention, "WIDE", width)
        patch.setattr(fast.layout, "STRETCHES", range(2, stretch + 1))
        if tiny.DEVICE == "cpu":
            patch.setattr(fast.layout, "recorder_for", lambda *_: Rerun())
        tree, padded = (
            tiny.shared(family, layout, "Be safe.")[0].run(*zip(*batch, strict=True), request, "")
            for layout in ("tree", "padded")
        )
    torch.testing.assert_close(tree.scores, padded.scores, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(tree.captured, padded.captured, atol=2e-4, rtol=1e-4)
    assert torch.equal(tree.replies, padded.replies)


def test_a_branch_starts_at_the_layer_where_it_first_differs():
    tokens = np.arange(10)
    _, tree = packed([(tokens, rs.steer(R[n], positions=-1)) for n in (2, 3)])
    assert (4 - tree.start).sum() == 10 * 4 + 2
    _, tree = packed([(tokens, rs.steer(R[n])) for n in (1, 3, 2)])
    assert (4 - tree.start).sum() == 10 * (4 + 3 + 2)


def test_a_step_that_differs_by_job_shares_only_the_tokens_before_it():
    class ByJob(Change):
        by_job = True

    step = Step("resid_pre", (2,), ByJob(), -2)
    _, tree = packed([(np.arange(10), rs.Edit((step,)))] * 3)
    assert (4 - tree.start).sum() == 10 * 4 + 2 * 2 * 2


bounds = st.none() | st.integers(-9, 9)


@given(bounds, bounds)
def test_slices_of_positions_follow_python(start, stop):
    picked = at_positions(slice(start, stop), np.arange(9), 9).nonzero()[0]
    assert picked.tolist() == list(range(9))[start:stop]
