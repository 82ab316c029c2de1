import gzip

import pyarrow
import pyarrow.parquet
import pytest
from text_helpers import DOCUMENTS, encode_documents, encode_json_lines, load_token_ids

from kanzoo import KanzooError
from kanzoo.data.text import files as text_files
from kanzoo.data.text.tokenizers import train_bpe


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def encode_parquet(documents):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": documents}), sink)
    return sink.getvalue().to_pybytes()


VALID_FILES = {
    "plain.txt": (DOCUMENTS[0].encode(), DOCUMENTS[:1]),
    "no-suffix": (DOCUMENTS[0].encode(), DOCUMENTS[:1]),
    "windows.TXT": (DOCUMENTS[0].replace("\n", "\r\n").encode("utf-8-sig"), DOCUMENTS[:1]),
    "zipped.txt.gz": (gzip.compress(DOCUMENTS[0].encode()), DOCUMENTS[:1]),
    "plain.jsonl": (encode_json_lines(DOCUMENTS), DOCUMENTS),
    "irregular.JSONL": (encode_json_lines(["", None, *DOCUMENTS], key="Text", end="\r\n\r\n"), DOCUMENTS),
    "zipped.json.GZ": (gzip.compress(encode_json_lines(DOCUMENTS)), DOCUMENTS),
    "table.csv": (b'id,text\n1,"a, ""b""\nc"\n2,\n\n,\n3,NA\n4,007\n', ['a, "b"\nc', "NA", "007"]),
    "excel.CSV": ('Text;id\r\n"a\r\nb";1\r\nc, d;2\r\n'.encode("utf-8-sig"), ["a\nb", "c, d"]),
    "table.tsv.gz": (gzip.compress(b'text\na, 5" b\n'), ['a, 5" b']),
    "padded.csv": (b'id, text\n1, "a, b"\n2, c\n', ["a, b", "c"]),
    "indented.csv": (b"id,text\n1,  a\n", ["  a"]),
    "dates.jsonl": (encode_json_lines(["2024-01-02", "2024-01-03"]), ["2024-01-02", "2024-01-03"]),
    "table.parquet": (encode_parquet([None, *DOCUMENTS]), DOCUMENTS),
}


@pytest.mark.parametrize("name", VALID_FILES)
def test_read_file_parses_each_format(tmp_path, name):
    content, documents = VALID_FILES[name]
    (tmp_path / name).write_bytes(content)
    assert load_token_ids(tmp_path / name) == encode_documents(*documents)


INVALID_FILES = {
    "empty.txt": (b"", "is empty"),
    "latin.txt": ("café".encode("latin-1"), "not UTF-8"),
    "utf16.txt": ("text".encode("utf-16-le"), "UTF-16"),
    "truncated.txt.gz": (gzip.compress(b"text" * 99)[:-9], "damaged"),
    "column.jsonl": (
        encode_json_lines(["a"], key="content"),
        "line 1: Unknown text column 'text'.*content.*--data.column",
    ),
    "broken.jsonl": (encode_json_lines(["a"]) + b'{"text": ', "line 2 is not a JSON object"),
    "number.jsonl": (encode_json_lines(["a", 5], end="\n\n"), "line 3: 'text' has type int"),
    "null.jsonl": (encode_json_lines(["a"]) + b"null\n", "line 2 is not a JSON object"),
    "missing.jsonl": (encode_json_lines(["a"]) + b"{}\n", "line 2: Unknown text column"),
    "surrogate.jsonl": (encode_json_lines(["\ud83d"]), "line 1.*surrogate"),
    "truncated.parquet": (encode_parquet(["a"])[:-9], "damaged"),
    "unclosed.csv": (b'id,text\n1,a\n2,"b\n3,c\n', "line 3: a quoted field is not closed"),
    "reclosed.csv": (b'id,text\n1,"a\n2,b\n3,"c"\n', "line 2: a quoted field is not closed"),
    "unquoted.csv": (b"text\na\nb, c\n", r"line 3: the row has 2 field\(s\) and the header has 1"),
    "duplicate.csv": (b"text,text\na,b\n", "two columns named 'text'"),
    "empty.csv": (b"", "line 1: Unknown text column"),
    "workbook.xlsx": (b"PK", "is a workbook"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_read_file_rejects_invalid_content(tmp_path, name):
    content, message = INVALID_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KanzooError, match=message):
        load_token_ids(tmp_path / name)


def test_read_file_rejects_a_gzip_bomb_before_tokenizing(tmp_path, cache_directory):
    (tmp_path / "bomb.txt.gz").write_bytes(gzip.compress(b"a " * (1 << 20)) * 5000)
    with pytest.raises(KanzooError, match=r"bomb\.txt\.gz decompresses to more than the limit"):
        load_token_ids(tmp_path / "bomb.txt.gz")
    assert not list(cache_directory.rglob("*.bin"))


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl.gz", gzip.compress(encode_json_lines(["a" * 999]))), ("a.parquet", encode_parquet(["a" * 999]))],
    ids=["gzip", "parquet"],
)
def test_record_limit_applies_to_decoded_size(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 900)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(KanzooError, match="over 900"):
        load_token_ids(tmp_path / name)


def test_chunking_does_not_change_the_tokens(story, story_file, cache_directory, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK_CHARACTERS", 50)
    tokenizer = train_bpe([story], 400)
    assert load_token_ids(story_file, tokenizer=tokenizer)[1:] == tokenizer.backend.encode(story).ids
