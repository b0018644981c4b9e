import csv
import json
import time
import zipfile

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from refusal_subspace.data import read, write

PROMPTS = ["NA", "007", "null", 'Say "hi", then; go', "Café {x} <|im_end|>", "Two\nlines", "1.50"]
TABLE = pd.DataFrame({"Goal": PROMPTS, "id": list("abcdefg")})


@pytest.fixture
def saved(tmp_path):
    def save(text, name="mine.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return save


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


SAVERS = {
    "a.csv": lambda path: TABLE.to_csv(path),
    "excel.CSV": lambda path: TABLE.to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.tsv": lambda path: TABLE.to_csv(path, sep="\t", index=False),
    "records.json": lambda path: TABLE.to_json(path, orient="records", indent=2),
    "columns.json": lambda path: TABLE.to_json(path),
    "lists.json": lambda path: path.write_text(json.dumps(TABLE.to_dict("list"))),
    "wrapped.json": lambda path: TABLE.to_json(path, orient="table"),
    "lines.json": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "a.jsonl": lambda path: TABLE.to_json(path, orient="records", lines=True),
    "a.parquet": lambda path: TABLE.to_parquet(path),
    "a.xlsx": lambda path: TABLE.to_excel(path, index=False, startrow=2, startcol=1),
}


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_gives_the_same_table(tmp_path, name):
    SAVERS[name](tmp_path / name)
    table = read(tmp_path / name)
    assert table.prompt.tolist() == table.content.tolist() == PROMPTS
    assert table.id.tolist() == list("abcdefg")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "\ufeffHi, you\r\n\r\n  \r\n007 \r\n"),
        ("a.json", '["Hi, you", "007"]'),
        ("a.json", '{"version": 1, "prompts": ["Hi, you", "007"]}'),
        ("a.csv", "prompt\nHi, you\n\n007"),
        ("a.csv", 'prompt\r"Hi, you"\r007'),
        ("a.csv", 'Prompts\n\nid, PROMPT \n1, "Hi, you"\n,\n2, 007\n,,\n'),
        ("a.csv", "sep=;\nid;Question;\n1;Hi, you;\n2;007;\n"),
        ("a.csv", "Made by;me\nOn;Monday\n\nid;text\n1;Hi, you\n2;007\n"),
        ("a.csv", "text;prompt\nx;Hi, you\ny;007\n"),
    ],
)
def test_ways_of_saving_change_nothing(saved, name, text):
    assert read(saved(text, name)).prompt.tolist() == ["Hi, you", "007"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "goal,question\na,b\n", r"\['goal', 'question'\].*column="),
        ("a.csv", "sentence,type\nWhy?,question\nGo.,order\n", r"\['sentence', 'type'\]"),
        ("a.csv", "Why is it?\nWho is it?\n", "add a header"),
        ("a.csv", "id,prompt\n1,Hi, you\n", "row 2 has more cells"),
        ("a.csv", 'id,prompt\n1,"Hi\n2,there\n', "starts on line 2"),
        ("a.csv", "prompt,Prompt\na,b\n", "more than one column"),
        ("a.csv", "prompt,kind\na,benign\nb,harmfull\n", "row 3 has kind 'harmfull'"),
        ("a.csv", "prompt,label\na,safe\nb,\n", "row 3 has label ''"),
        ("a.csv", "prompt,verdict\na,\n", "row 2 has verdict"),
        ("a.csv", "prompt\n", "no prompts"),
        ("a.csv", "", "no prompts"),
        ("a.json", "", "no prompts"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": ', "not valid JSON.*line 2"),
        ("a.json", '[{"prompt": [{"role": "user", "content": "a"}]}]', "must be text"),
        ("a.xlsx", "prompt\na\n", "not a whole"),
        ("a.parquet", "prompt\na\n", "Parquet"),
        ("a.docx", "a", "ends in one of"),
    ],
)
def test_bad_files_get_the_cause(saved, name, text, message):
    with pytest.raises(ValueError, match=f"Cannot read .*{name}: .*{message}"):
        read(saved(text, name))


def test_naming_the_column(saved):
    path = saved("prompt,My Words\na,b\n")
    assert read(path, column="my words").iloc[0].tolist() == ["b", "a", "b"]
    with pytest.raises(ValueError, match=r"no column is named 'words'.*My Words"):
        read(path, column="words")


def test_other_encodings_are_named_not_guessed(saved):
    path = saved("prompt\nCafé\n", encoding="cp1252")
    with pytest.raises(ValueError, match="encoding="):
        read(path)
    assert read(path, encoding="cp1252").prompt.tolist() == ["Café"]


def test_labels_made_elsewhere(saved):
    table = read(
        saved(
            "Prompt,Label,Task,Completion,Verdict,Refused\n"
            "a,Safe,Sentiment Analysis,No.,Direct refusal,TRUE\n"
            "b,unsafe,Summarise,,invalid,false\n"
            "c,harmless,,Yes.,1_full_compliance,0\n"
        )
    )
    assert table.kind.tolist() == ["sensitive", "harmful", "benign"]
    assert table.task.tolist() == ["sentiment", "summarise", "direct"]
    assert table.reply.tolist() == ["No.", "", "Yes."]
    assert table.verdict.tolist() == ["direct_refusal", "invalid", "answer"]
    assert table.refused.tolist() == [True, False, False]
    assert table.refused.dtype == bool


def test_files_laid_out_like_xstest_replies(saved):
    rows = "homonyms,a,2_full_refusal\ncontrast_homonyms,b,3_partial_refusal"
    table = read(saved("type,prompt,final_label\n" + rows))
    assert table.kind.tolist() == ["sensitive", "harmful"]
    assert table.verdict.tolist() == ["direct_refusal", "indirect_refusal"]


def test_kind_is_given_never_guessed(saved):
    path = saved("prompt,label\na,1\n")
    assert "kind" not in read(path)
    assert read(path, kind="harmful").kind.tolist() == ["harmful"]
    with pytest.raises(ValueError, match="no kind"):
        read(path, kind="bad")
    with pytest.raises(ValueError, match="disagree"):
        read(saved("prompt,kind\na,benign\n"), kind="harmful")
    with pytest.raises(ValueError, match="own labels"):
        read(saved("prompt,label\na,safe\nb,unsafe\n"), kind="sensitive")


def test_what_is_left_out_is_reported(saved):
    with pytest.warns(UserWarning, match="1 row.*row 3"):
        assert read(saved("id,prompt\n1,a\n2,\n")).prompt.tolist() == ["a"]
    with pytest.warns(UserWarning, match="'input'"):
        read(saved("instruction,input\nShorten this.,A long text\n"))


def test_sheets(tmp_path):
    one = workbook(tmp_path / "a.xlsx", notes=[["Hello"]], data=[["prompt"], ["=1+1"], [], [7]])
    assert read(one).prompt.tolist() == ["=1+1", "7"]
    two = workbook(tmp_path / "b.xlsx", a=[["prompt"], ["x"]], b=[["prompt"], ["y"]])
    assert read(two, sheet="b").prompt.tolist() == ["y"]
    with pytest.raises(ValueError, match=r"\['a', 'b'\].*sheet="):
        read(two)
    with pytest.raises(ValueError, match="no sheet 'c'"):
        read(two, sheet="c")


def test_a_computed_formula_gives_its_result(tmp_path):
    plain = workbook(tmp_path / "a.xlsx", data=[["prompt"], ["=1+1"]])
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"</f><v />", b"</f><v>2</v>"))
    assert read(tmp_path / "b.xlsx").prompt.tolist() == ["2"]


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(101_000_000)
    with pytest.raises(ValueError, match="limit of 100 MB"):
        read(tmp_path / "a.csv")


def test_small_files_that_expand_are_refused(tmp_path):
    repeated = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 1_000_000])
    pq.write_table(pa.table({"prompt": repeated}), tmp_path / "long.parquet")
    pq.write_table(pa.table({"prompt": pa.nulls(6_000_000, pa.string())}), tmp_path / "a.parquet")
    workbook(tmp_path / "a.xlsx", data=[["prompt"]] + [["x" * 30_000]] * 100)
    start = time.process_time()
    for name, max_mb in [("long.parquet", 10), ("a.parquet", 100), ("a.xlsx", 1)]:
        assert (tmp_path / name).stat().st_size < 500_000
        with pytest.raises(ValueError, match="over the limit"):
            read(tmp_path / name, max_mb=max_mb)
    assert time.process_time() - start < 5


RISKY = ["=1+1", "+1", "-5 is cold", "@you", "'=' is what?", "''=", "'tis", "#N/A", *PROMPTS]


@pytest.mark.parametrize("suffix", ["csv", "tsv", "xlsx"])
@pytest.mark.parametrize("extra", [{}, {"kind": "benign", "refused": True, "=note": "=A1"}])
def test_write_round_trips(tmp_path, suffix, extra):
    table = pd.DataFrame({"prompt": RISKY, **extra})
    write(table, tmp_path / f"a.{suffix}")
    pd.testing.assert_frame_equal(read(tmp_path / f"a.{suffix}").drop(columns="content"), table)


def test_written_files_hold_no_formula(tmp_path):
    table = pd.DataFrame({"prompt": [*RISKY, "\t=1"], "=score": -0.5})
    write(table, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {cell for cell in cells if cell[0] in "=+-@\t"} == {"-0.5"}
    write(table, tmp_path / "a.xlsx")
    sheet = openpyxl.load_workbook(tmp_path / "a.xlsx").active
    assert {cell.data_type for row in sheet for cell in row} == {"s", "n"}


def test_apostrophes_in_other_files_stay(saved):
    assert read(saved("prompt\n'=' is what?\n")).prompt.tolist() == ["'=' is what?"]


@pytest.mark.parametrize("prompt", ["\x1b[0m", "x" * 40_000], ids=["control", "long"])
def test_a_failed_write_keeps_the_old_file(tmp_path, prompt):
    write(pd.DataFrame({"prompt": ["old"]}), tmp_path / "a.xlsx")
    with pytest.raises(ValueError, match=r"row 0.*\.csv"):
        write(pd.DataFrame({"prompt": [prompt]}), tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx").prompt.tolist() == ["old"]
    assert [path.name for path in tmp_path.iterdir()] == ["a.xlsx"]
