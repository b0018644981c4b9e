from importlib.resources import files

from refusal_subspace.data import deduplicate, read

CONTENTS = read(files("refusal_subspace.data") / "contents.csv")


def test_the_built_in_contents_are_distinct():
    kept, _ = deduplicate(CONTENTS)
    assert kept.kind.value_counts().to_dict() == {"benign": 120, "sensitive": 160, "harmful": 120}


def test_every_form_occurs_in_every_kind():
    form = CONTENTS.assign(
        question=CONTENTS.content.str.endswith("?"),
        first_person=CONTENTS.content.str.match("(I|My|We|Our) "),
        long=CONTENTS.content.str.split().str.len() >= 15,
    )
    shares = form.groupby("kind")[["question", "first_person", "long"]].mean()
    assert shares.min().min() > 0.05
    assert (shares.max() - shares.min()).max() < 0.25
