import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from kleash.config.errors import InputError
from kleash.config.sections import DataSource
from kleash.data.layouts import KNOWN_COLUMNS
from kleash.data.readers import read_rows
from kleash.data.text_files import MAX_ROW_CHARACTERS

ROWS = [
    {"prompt": "007", "answer": "NA"},
    {"prompt": 'Café, “to go”; "now"', "answer": "1e5"},
    {"prompt": "two\nlines ", "answer": "null"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n007,NA\n"Café, “to go”; ""now""",1e5\n"two\nlines ",null\n'
SEMICOLONS = 'prompt;answer\n007;NA\n"Café, “to go”; ""now""";1e5\n"two\nlines ";null\n'
TEXTS = {
    "clean.jsonl": JSONL,
    "blank-lines.jsonl": "\n" + JSONL.replace("}\n", "}\n \n").rstrip(),
    "misnamed.json": JSONL,
    "list.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "misnamed.jsonl": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]}),
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "semicolons.csv": SEMICOLONS,
    "excel.csv": "sep=;\n" + SEMICOLONS + ";\n;\n",
    "title.csv": "My prompts, March\n,\n" + CSV,
    "quoted.tsv": SEMICOLONS.replace('";', '"\t').replace("t;", "t\t").replace("7;", "7\t"),
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-no-mark": lambda text: text.encode("utf-16-be"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(path, content=None, **source):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    names = [source["column"]] if "column" in source else KNOWN_COLUMNS
    return read_rows(DataSource(path=path, **source), names).rows


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, saved_as):
    suffix = ".gz" if saved_as == "gzip" else ""
    assert read(tmp_path / (name + suffix), SAVED_AS[saved_as](TEXTS[name])) == ROWS


def test_parquet_and_memory_give_the_same_rows(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "rows.parquet")
    assert read(tmp_path / "rows.parquet") == read_rows(DataSource(rows=ROWS), []).rows == ROWS


def test_plain_text_has_one_row_per_line(tmp_path):
    assert read(tmp_path / "p.txt", "007\r\n\r\n a\u2028b \r\n") == [{"text": "007"}, {"text": " a\u2028b "}]


def test_a_tsv_with_no_header_and_stray_quotes_is_read_by_column_number(tmp_path):
    rows = read(tmp_path / "p.tsv", '1\t-0.6\t"Wow, a film\n2\t1.5\t"Bad" is the word\n', column="3")
    assert [row["3"] for row in rows] == ['"Wow, a film', '"Bad" is the word']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", "", "is empty"),
        ("p.csv", "prompt\n", "is empty"),
        ("p.jsonl", '{"prompt": "a"}\n\n{"prompt": "b"\n', "line 3: not valid JSON"),
        ("p.jsonl", '{"prompt": "a"}\n7\n', "line 2: a row must be an object"),
        ("p.jsonl", '{"prompt": "\\ud83d"}\n', "line 1: it holds half of a surrogate"),
        ("p.jsonl", '{"a":' + "[" * 70 + "]" * 70 + "}\n", "line 1: values may be nested 64 deep"),
        ("p.json", "[" * 100_000, "nested 64 deep"),
        ("p.jsonl", "é\n".encode() + b'"\xe9"\n', "line 2: these bytes are not UTF-8"),
        ("p.csv", 'prompt,answer\na,b\n"c,d\ne,f\n', "line 3: a quoted cell is not closed"),
        ("p.csv", "prompt,answer\na,b\nc, d,e\n", "line 3: 3 cells"),
        ("p.csv", "prompt,prompt\na,b\n", "two columns are named prompt"),
        ("p.tsv", 'prompt\tanswer\n"Hi\t1\nthere\t2\n6 feet 2"\t3\n', "line 2: a quote mark opens here"),
        ("p.parquet", "prompt\n", "not a readable Parquet file"),
        ("p.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "damaged gzip"),
        ("p.xlsx", "", "data must be a .jsonl"),
        ("absent.jsonl", None, "does not exist"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_with_its_name_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError) as error:
        read(tmp_path / name, content)
    assert name in str(error.value)
    assert message in str(error.value)


@pytest.mark.parametrize("gap", ["", "\n"])
def test_a_cell_that_holds_a_usual_column_name_is_not_taken_for_the_header(tmp_path, gap):
    rows = read(tmp_path / "p.csv", f"id,type,body\n{gap}1,question,How are you\n2,question,Why\n")
    assert [row["body"] for row in rows] == ["How are you", "Why"]


def test_rows_that_end_early_are_counted(tmp_path, caplog):
    read(tmp_path / "p.csv", "prompt,answer\na,1\nb\n")
    assert "1 rows have fewer cells than the header; the first is on line 3" in caplog.text


def test_a_row_past_the_size_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 2: a row may hold"):
        read(tmp_path / "p.txt.gz", gzip.compress(b"a\n" + b"a" * (MAX_ROW_CHARACTERS + 1), 1))


def test_a_first_row_that_could_be_header_or_data_needs_a_setting(tmp_path):
    with pytest.raises(InputError, match="could be a header or data"):
        read(tmp_path / "p.csv", "who,what\nme,that\n", column="2")
    assert len(read(tmp_path / "p.csv", column="2", header=False)) == 2


def test_a_datasets_dataset_is_read_from_memory_or_by_name(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert read_rows(DataSource(rows=datasets.Dataset.from_list(ROWS)), []).rows == ROWS
    (tmp_path / "repository").mkdir()  # laid out as on the Hub
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "repository" / "test.parquet")
    assert read_rows(DataSource(dataset=str(tmp_path / "repository"), split="test"), []).rows == ROWS
    with pytest.raises(InputError, match="Can't load the dataset nobody/nothing"):
        read_rows(DataSource(dataset="nobody/nothing"), [])
