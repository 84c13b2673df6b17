import csv
import json
import os
import re
import resource
import shutil
import subprocess
from contextlib import contextmanager

import pandas as pd
import pytest

from headrace import InvalidRequestError, Job
from tests.client.jobs.answering import answer, run

PROMPTS = ['say "a",\r\nb;\tc', "밤 🦉\u2028", " x\r"]
FORMULAS = ["=1+1", "+A1", "- item", "@SUM(1)", "\t=1+1", "'=1+1"]
tables = pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.parquet"])


@pytest.fixture
def input(tmp_path):
    rows = [{"id": f"00{i}", "prompt": each, "topic": each} for i, each in enumerate(PROMPTS)]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    return tmp_path / "in.json"


def load(path):
    if path.suffix == ".parquet":
        return pd.read_parquet(path)
    return pd.read_csv(path, sep="\t" if path.suffix == ".tsv" else ",", dtype={"id": str})


def beside(path):
    return {each.name for each in path.parent.iterdir()} - {path.name}


@contextmanager
def room_for(size):
    """A write beyond `size` bytes of any file is cut short and then fails, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@tables
def test_a_table_is_in_the_inputs_order_and_is_all_that_a_rerun_needs(input, name):
    run(input, out := input.with_name(name), failing=[1])
    table = load(out)
    assert list(table)[:7] == ["row", "id", "topic", "text", "finish_reason", "error", "error_code"]
    assert (list(table.topic), table.error[1], beside(input)) == (PROMPTS, "Row 2: bad", {name})

    assert run(input, out) == 2
    table = load(out)
    assert (list(table.id), list(table.text)) == (["000", "001", "002"], PROMPTS)
    assert table.error.isna().all() and table.completion_tokens.sum() == 9 and list(table.seed) == [7] * 3

    written = out.stat()
    assert (run(input, out), beside(input)) == (3, {name}) and os.path.samestat(written, out.stat())


@tables
def test_a_kill_at_any_stage_loses_no_row(input, name, tmp_path):
    """A copy of the folder is what a kill at that moment would leave."""
    (folder := tmp_path / "job").mkdir()
    run(input, folder / name, only=[0])
    with Job(input, folder / name) as job:
        shutil.copytree(folder, tmp_path / "opened")
        answer(job, only=[2])
        shutil.copytree(folder, tmp_path / "running")
        job._output.finish()
        shutil.copytree(folder, tmp_path / "written")
    os.truncate(tmp_path / "opened" / f"{name}.partial.jsonl", 30)
    (tmp_path / "running" / f".{name}.tmp").write_text("half a table")
    for stage, kept in {"opened": 1, "running": 2, "written": 2}.items():
        assert run(input, out := tmp_path / stage / name) == kept
        assert (list(load(out).text), beside(out)) == (PROMPTS, set())


@pytest.mark.parametrize("name", ["out.csv", "out.parquet", "out.xlsx"])
def test_json_lines_under_a_tables_name_go_on_as_json_lines(tmp_path, name, caplog):
    """The record is the first release's. Its digest covers the 1.0 as written, and not the note."""
    (input := tmp_path / "in.csv").write_text("id,prompt,temperature,note\nq,a,1.0,x\nr,b,,y\n")
    old = '{"v": 1, "row": 0, "digest": "615326794e1a0d7f", "id": "q", "text": "old"}\n'
    (out := tmp_path / name).write_text(old + old[:20])
    assert run(input, out) == 1 and "holds JSON Lines" in caplog.text
    assert out.read_text().startswith(old) and len(pd.read_json(out, lines=True)) == 2

    out.rename(tmp_path / "new.csv.partial.jsonl")
    assert run(input, tmp_path / "new.csv") == 2
    assert load(tmp_path / "new.csv")[["text", "note"]].values.tolist() == [["old", "x"], ["b", "y"]]


@tables
def test_what_is_not_this_inputs_table_is_refused_and_left_alone(input, name):
    out = input.with_name(name)
    (other := input.with_name("other.txt")).write_text("z")
    run(other, out)
    foreign = pd.DataFrame({"text": ["mine"]})
    for content in (out.read_bytes(), foreign.to_parquet(), foreign.to_csv().encode(), b"notes", b"{notes"):
        out.write_bytes(content)
        with pytest.raises(InvalidRequestError, match="Choose another output"):
            Job(input, out)
        assert (out.read_bytes(), beside(input)) == (content, {name, other.name})


def test_mistakes_with_tables(input):
    with Job(input, out := input.with_name("out.csv")) as job:
        with pytest.raises(InvalidRequestError, match="Another job"):
            Job(input, out)
        assert beside(input) == {"out.csv.partial.jsonl"} and job.progress.kept == 0
    with pytest.raises(InvalidRequestError, match=r"cannot write \.xlsx"):
        Job(input, input.with_name("out.xlsx"))
    input.write_text('[{"id": 1, "prompt": "a"}, {"id": 1, "prompt": "b"}]')
    with pytest.raises(InvalidRequestError, match="Rows 1 and 2"):
        Job(input, out)
    assert not beside(input)


@tables
def test_no_rows_make_a_table_without_rows(input, name):
    input.write_text("[]")
    run(input, out := input.with_name(name))
    assert run(input, out) == 0 and load(out).text.empty


def test_a_csv_that_was_sorted_and_given_a_column_goes_on(input):
    run(input, out := input.with_name("out.csv"), only=[0, 1])
    load(out).assign(usage=["good", "poor"])[::-1].to_csv(out, sep=";", index=False)
    assert run(input, out) == 2
    assert list(load(out).text) == PROMPTS and list(load(out).usage[:2]) == ["good", "poor"]


def test_text_that_would_be_a_formula_gets_one_apostrophe(input):
    plain = ["-5", "+1.5e3", "'tis", "a=b"]
    input.write_text(json.dumps([{"prompt": each, "=name": each} for each in FORMULAS + plain]))
    run(input, out := input.with_name("out.csv"), failing=[9])
    run(input, out)
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["text"] for row in rows] == [f"'{each}" for each in FORMULAS] + plain
    assert [row["'=name"] for row in rows] == [row["text"] for row in rows]
    assert [re.sub(r"^'(?='*\s*[=+@-])", "", row["text"]) for row in rows] == FORMULAS + plain


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("soffice"), reason="needs LibreOffice")
def test_libreoffice_runs_no_formula_and_what_it_saves_goes_on(input, tmp_path):
    import openpyxl

    def convert(path, format, *options):
        profile = f"-env:UserInstallation={(tmp_path / 'profile').as_uri()}"
        command = [
            "soffice",
            profile,
            "--headless",
            "--convert-to",
            format,
            "--outdir",
            tmp_path,
            *options,
            path,
        ]
        subprocess.run(command, check=True, capture_output=True)

    input.write_text(json.dumps([*FORMULAS, "밤 é", "last"]))
    run(input, out := tmp_path / "out.csv", failing=[7])
    (unescaped := tmp_path / "unescaped.csv").write_bytes(out.read_bytes().replace(b"'=", b"="))
    for path, formulas in {unescaped: 1, out: 0}.items():
        convert(path, "xlsx", "--infilter=CSV:44,34,76")  # commas, quotes, UTF-8
        _, *cells = openpyxl.load_workbook(path.with_suffix(".xlsx")).active["C"]
        assert sum(cell.data_type == "f" for cell in cells) == formulas
    assert (cells[0].value, cells[6].value) == ("'=1+1", "밤 é")
    convert(out.with_suffix(".xlsx"), "csv:Text - txt - csv (StarCalc):59,34,76")
    assert ";" in out.read_text() and run(input, out) == 7

    for format, name in {"xls": r"Office 97-2003 file \(.xls\)", "ods": "OpenDocument"}.items():
        convert(out, format)
        with pytest.raises(InvalidRequestError, match=f"{name}.* Save the sheet as CSV"):
            Job(out.with_suffix(f".{format}"), tmp_path / "other.jsonl")


@tables
def test_a_full_disk_keeps_the_old_table_and_the_journal(input, name):
    run(input, out := input.with_name(name), only=[0])
    before = out.read_bytes()
    job = Job(input, out)
    answer(job)
    with pytest.raises(InvalidRequestError, match="The finished rows are in"), room_for(100):
        job.close()
    assert (out.read_bytes(), beside(input)) == (before, {name, f"{name}.partial.jsonl"})
    assert (run(input, out), list(load(out).text), beside(input)) == (3, PROMPTS, {name})


def test_a_full_disk_leaves_json_lines_whole(input):
    run(input, out := input.with_name("out.jsonl"), only=[0, 1], failing=[1])
    before = out.read_bytes()
    with pytest.raises(InvalidRequestError, match=r"out\.jsonl: File too large"), room_for(10):
        Job(input, out)  # which drops the failed row
    assert (out.read_bytes(), beside(input)) == (before, {out.name})

    with Job(input, out) as job:
        with pytest.raises(OSError, match="too large"), room_for(out.stat().st_size + 10):
            answer(job)
        answer(job, only=[1])  # when there is room again
    assert run(input, out) == 2


def test_columns_that_were_added_after_a_kill_are_kept_whatever_their_titles(input):
    run(input, out := input.with_name("out.csv"), only=[0, 1])
    with Job(input, out):
        left_by_the_kill = (journal := out.with_name("out.csv.partial.jsonl")).read_bytes()
    journal.write_bytes(left_by_the_kill)
    table = load(out)
    for title, cells in (("grade", "AB"), ("", "cd"), ("", "ef")):
        table.insert(0, title, list(cells), allow_duplicates=True)
    table.to_csv(out, index=False)
    assert run(input, out) == 2
    assert load(out)[["grade", "column_2", "column_1"]].head(2).sum().tolist() == ["AB", "cd", "ef"]
