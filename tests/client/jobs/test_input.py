import bz2
import gzip
import io
import json
import lzma
import pickle
import tracemalloc
from contextlib import ExitStack

import pytest

from headrace import InvalidRequestError
from headrace.client.jobs import json_input
from headrace.client.jobs.input import Input, grouped

PROMPTS = ["Hello, world", "밤 🦉\u2028é"]
FILES = {
    "a.jsonl": '{"prompt": "Hello, world"}\n{"prompt": "밤 🦉\u2028é"}\n',
    "a.txt": "Hello, world\n밤 🦉\u2028é\n",
    "a.csv": 'prompt,note\n"Hello, world",x\n밤 🦉\u2028é,\n',
    "one column.csv": "Prompt\nHello, world\n밤 🦉\u2028é\n",
    "semicolons.CSV": 'sep=;\nNote; "PROMPT"\nx;Hello, world\n;\n;밤 🦉\u2028é\n',
    "tabs": "note\tprompt\nx\tHello, world\ny\t밤 🦉\u2028é\n",
    "spaces.txt": 'note, prompt\nx, "Hello, world"\n\ufeffnote, prompt\ny, 밤 🦉\u2028é\n',
    "hint": "sep=;\nprompt;note\nHello, world\n밤 🦉\u2028é\n",
    "title.csv": 'Prompts, March\nBy:,Ann\n,\nprompt,note\n"Hello, world",x\n밤 🦉\u2028é,\n',
    "array.json": json.dumps([{"prompt": each} for each in PROMPTS]),
    "array.jsonl": json.dumps([{"prompt": each} for each in PROMPTS]) + "\n",
    "indented": json.dumps([{"Prompt": each} for each in PROMPTS], indent=2, ensure_ascii=False),
    "strings.json": json.dumps(PROMPTS),
    "jq.jsonl": "\n".join(json.dumps({"prompt": each}, indent=2) for each in PROMPTS),
    "objects": '{"prompt": "Hello, world"}\n{"prompt": "밤 🦉\u2028é"}',
    "lines": "Hello, world\n밤 🦉\u2028é",
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\r\n \r\n"])
def test_a_file_as_people_save_it_gives_the_same_rows(read, name, ending):
    rows = read(name, FILES[name].replace("\n", ending).encode("utf-8-sig"))
    assert [(row.fields, row.fault) for row in rows] == [({"prompt": each}, "") for each in PROMPTS]


def test_a_sentence_is_no_header(read):
    assert len(read("piped", "Define: late, prompt, early\nRed, green, blue\n")) == 2


@pytest.mark.parametrize("line", ["PAR1 is a receptor", "[INST] Hello", "{Hello}", "BZh, said the bee"])
def test_a_text_may_begin_as_another_format_does(read, line):
    assert [row.fields for row in read("a.txt", line)] == [{"prompt": line}]


def test_a_header_below_the_first_line_is_mentioned(read, caplog):
    content = "March\n\nid,prompt\nq,Hello\n"
    assert [(row.id, row.line) for row in read("a.csv", content)] == [("q", 4)]
    assert "The header is on line 3" in caplog.text
    assert len(read("piped", content)) == 3 and "--format csv" in caplog.text


def test_an_array_gives_the_rows_of_json_lines_wherever_its_chunks_end(read, monkeypatch):
    values = [{"prompt": 'a "],\\ 🦉', "top_p": 0.25}, -12.5e-30, {"id": "b", "prompt": [1, 2]}, None]
    expected = [(row.id, row.digest) for row in read("a.jsonl", "\n".join(map(json.dumps, values)))]
    for size in range(1, 70):
        monkeypatch.setattr(json_input, "_CHUNK_CHARACTERS", size)
        assert [(row.id, row.digest) for row in read("a.json", json.dumps(values))] == expected


def test_a_workbook_is_refused_by_its_name(read):
    import openpyxl

    openpyxl.Workbook().save(file := io.BytesIO())
    for name in ("a.xlsx", "renamed.csv"):
        with pytest.raises(InvalidRequestError, match=r"Excel workbook \(.xlsx\). Save the sheet as CSV"):
            read(name, file.getvalue())


def test_a_csv_row_has_its_id_its_fields_and_its_first_line(read):
    rows = read("a.csv", 'ID,prompt,Max_Tokens\r\n007,"a\r\n\r\nb",5\r\n,c,\r\n')
    assert [(row.id, row.fields) for row in rows] == [
        ("007", {"prompt": "a\n\nb", "max_tokens": 5}),
        (5, {"prompt": "c"}),
    ]


@pytest.mark.parametrize("titles", ["Max Tokens;Top-P", "maxTokens;topP"])
def test_a_spreadsheets_titles_and_decimal_commas(read, titles):
    rows = read("a.csv", f"Prompt;{titles}\n1,5;20;0,25\n" * 2)
    assert [row.fields for row in rows] == [{"prompt": "1,5", "max_tokens": 20, "top_p": 0.25}] * 2


@pytest.mark.parametrize("number", ["1.000", "1,000", "1\xa0000"])
def test_a_thousand_is_not_read_as_one(read, number):
    marked, plain = read("a.csv", f"prompt;max_tokens\na;{number}\nb;1000\n")
    assert "`max_tokens`" in marked.fault and "without separators" in marked.fault
    assert plain.fields["max_tokens"] == 1000


@pytest.mark.parametrize(
    ("name", "bad", "cause"),
    [
        ("a.jsonl", b'{"prompt": ', "not JSON"),
        ("a.jsonl", b"[1]", "not a JSON object"),
        ("a.jsonl", b"[" * 100_000, "too deeply"),
        ("a.jsonl", b'{"id": NaN}', "Its id"),
        ("a.jsonl", b'{"id": "\\ud800"}', "not UTF-8"),
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.csv", b"1,Hello, world", "3 cells"),
        ("a.csv", b'1,"Hello" world', "not CSV"),
    ],
    ids=range(8),
)
def test_a_bad_row_is_alone(read, name, bad, cause):
    head = b"id,prompt\n" if name == "a.csv" else b"\n"
    good = b'{"prompt": "a"}\n' if name == "a.jsonl" else b"1,a\n"
    first, second, third = read(name, head + good + bad + b"\n" + good)
    assert (first.fault, second.line, third.fault) == ("", 3, "") and cause in second.fault


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", b"Hello\nPK\0\3", "Line 2 has a zero byte"),
        ("a.txt", "Hello\n".encode("utf-16"), "UTF-16 text. Save it as UTF-8"),
        ("a.txt", "Hello\n".encode("utf-16-be"), "UTF-16"),
        ("a.csv", "prompt\n".encode("utf-32"), "UTF-32"),
        ("a.jsonl.gz", gzip.compress(b"{}", mtime=0), "gzip -dc"),
        ("a.jsonl", lzma.compress(b"{}"), "xz -dc"),
        ("a.txt", bz2.compress(b"{}"), "bzip2 -dc"),
        ("a.pkl", pickle.dumps(["Hello"]), "pickle"),
        ("a.xlsx", b"PK\3\4 cut short", "damaged"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", "cannot be read as Parquet"),
        ("a.csv", "id,text\n1,prompt\n2,b\n", "line 1 has no column named `prompt`"),
        ("a.csv", "\nid,text\n1,a\n", "line 2 has no column named `prompt`"),
        ("a.csv", "prompt,Prompt\n", "twice"),
        ("a.csv", 'prompt\na\n"b\nc\n', "quote on line 3"),
        ("a.tsv", 'id\tprompt\n1\t"To be\n2\tA nail of 5"\n', "quote on line 2"),
        ("piped", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "Line 3 is not JSON: Expecting ','"),
        ("a.json", '[{"prompt": "a"},\n', "Line 2 is not JSON: .* end of the file"),
        ("a.json", '// prompts\n[\n{"prompt": "a"}\n]', "Line 1 is not JSON: .* '// prompts"),
        ("a.json", "[" * 100_000, "too deeply"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_refused_whole(read, name, content, cause):
    with pytest.raises(InvalidRequestError, match=f"{name}: .*{cause}"):
        read(name, content)


def test_rows_that_share_a_prefix_come_together_in_flat_memory(tmp_path):
    def peak(count):
        (tmp_path / "a.txt").write_text("".join(f"{i % 16:02} document {i}\n" for i in range(count)))
        tracemalloc.start()
        with ExitStack() as stack:
            changes, last = 0, None
            for row in grouped(Input(tmp_path / "a.txt", None, stack).rows()):
                changes, last = changes + (row.fields["prompt"][:2] != last), row.fields["prompt"][:2]
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert changes == 16 * count // 2048
        return most

    assert peak(10 * 2048) - peak(2 * 2048) < 16 * 8 * 2048  # a digest for each row
