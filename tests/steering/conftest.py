import pytest
import tiny
import toy

import refusal_subspace as rs


@pytest.fixture(scope="session")
def fitted():
    model = tiny.shared_model()
    labelled, judge = toy.labelled(model, toy.prompts())
    return model, rs.fit_task_steering(model, labelled, toy.TASKS, judge=judge)


@pytest.fixture(scope="session")
def unseen():
    return toy.prompts(8, seed=1)
