"""Input files, as people and spreadsheets save them."""

import json

import pytest

from causeway.jobs.rows import InputError
from causeway.jobs.source import Source

TEXTS = ["Café, please", 'Say "hi"\nand go']
CSV = 'id,prompt\n1,"Café, please"\n2,"Say ""hi""\nand go"\n'
ROWS = [{"id": n, "prompt": text} for n, text in enumerate(TEXTS)]


def read(tmp_path, name, content, **options):
    (path := tmp_path / name).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return Source(path, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.csv", CSV.encode("utf-8-sig")),
        ("a.csv", CSV.encode("utf-16")),
        ("a.csv", f"```csv\n{CSV}```\n"),
        ("a.csv", CSV.replace(',"', ', "').replace(",p", ", p")),
        ("a.csv", b"\xfe\xff" + CSV.encode("utf-16-be")),
        ("a.csv", CSV.encode("utf-16-le")),
        ("a.csv", CSV.replace("\n", "\r\n")),
        ("a.csv", CSV.replace("\n", "\r")),
        ("a.csv", CSV.replace("prompt", " PROMPT ")),
        ("a.csv", "Prompt\nExported, today\n\n" + CSV.replace("\n2", "\n\n,\n2")),
        ("a.csv", 'sep=;\nid;prompt;\n1;Café, please;\n2;"Say ""hi""\nand go";\n'),
        ("a.CSV", 'prompt\nCafé, please\n"Say ""hi""\nand go"'),
        ("a.tsv", 'id\tprompt\n1\tCafé, please\n2\t"Say ""hi""\nand go"\n'),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, ROWS)).encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps(TEXTS)),
        ("a.json", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("data", "\n".join(map(json.dumps, ROWS))),
    ],
)
def test_every_form_gives_the_same_texts(tmp_path, name, content):
    source = read(tmp_path, name, content)
    assert [(source.text_of(row), row.error) for row in source] == [(text, None) for text in TEXTS]


def test_a_long_array_streams_and_counts_its_lines(tmp_path):
    rows = [{"text": "x" * (n % 900)} for n in range(3000)]
    found = list(read(tmp_path, "a.json", json.dumps(rows, indent=0)))
    assert [(row.line, row.fields) for row in found] == [
        (2 + 3 * n, row) for n, row in enumerate(rows)
    ]


@pytest.mark.parametrize("text", ["CAFÉ… “É”", "§¶± $$## ÷×", "é", "Ångström\x1b[0m 20°C"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_short_and_odd_texts_survive_each_encoding(tmp_path, text, encoding):
    (row,) = read(tmp_path, "a.txt", f"{text}\n".encode(encoding))
    assert row.fields == {"text": text}


@pytest.mark.parametrize("encoding", ["cp1251", "utf-16-le", "shift_jis"])
def test_any_other_encoding_can_be_named(tmp_path, encoding):
    (row,) = read(tmp_path, "a.csv", "text\nПривет\n".encode(encoding), encoding=encoding)
    assert row.fields == {"text": "Привет"}


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "--encoding must be"), ("hex", "--encoding must be"), ("ascii", "is not ascii")],
)
def test_a_wrong_encoding_is_explained(tmp_path, encoding, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, "a.txt", "é", encoding=encoding)


def test_an_array_as_python_and_people_write_it(tmp_path):
    found = read(tmp_path, "a.json", '[{"text": "a", "score": NaN},\n{"text": "\\ud83d"},\n]')
    assert [(row.line, row.fields["text"]) for row in found] == [(1, "a"), (2, "\ud83d")]


def test_plain_lines(tmp_path):
    found = read(tmp_path, "a.txt", "one, 1\r\n\r\n {two}\r\n")
    assert [(row.line, row.fields["text"]) for row in found] == [(1, "one, 1"), (3, " {two}")]


@pytest.mark.parametrize(
    ("name", "content", "errors"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text":\n7\n', [None, "not valid JSON", "must be an object"]),
        ("a.csv", 'id,text\n1,a,b\n2,"a"b\n3,c\n', ["3 cells under 2", "double it", None]),
    ],
)
def test_a_bad_row_is_only_that(tmp_path, name, content, errors):
    for row, error in zip(read(tmp_path, name, content), errors, strict=True):
        assert row.error is None if error is None else error in row.error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,words\n1,a\n", "no column named.*--column"),
        ("a.jsonl", '{"words": "a"}', "no column named.*words.*--column"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3 .* never closes"),
        ("a.json", '[{"text": "a"},\n{"text": }]', "line 2 .* not valid JSON"),
        ("a.json", '[{"text": "a"}', "ends too soon"),
        ("a.txt", "привет".encode("cp1251"), "line 1 has the byte 0xef.*--encoding"),
        ("a.txt", "café\ncafé".encode() + b"\x92s", "line 2 has the byte 0x92 after 'café'"),
        ("a.csv", CSV.encode("cp1252"), "line 2 has the byte 0xe9 .*cp1252"),
        ("a.csv", b"PK\x03\x04\x14\x00", "line 1 has the byte 0x00.*xlsx"),
        ("a.csv", "message,type\nHi,hello\nMy order?,question\nOk,end\n", "'message', 'type'"),
        ("a.csv", "message,type\n\nHi,hello\n\nMy order?,question\n", "no column named"),
        ("a.csv", "kind\ngreeting\nquestion\nthanks\n", "no column named"),
        ("a.tsv", 'text\n"One\ntwo\nthree"\n', "line 2 .* takes in the next rows"),
        ("a.tsv", 'text\tid\n"One\t1\ntwo\nthree"\t3\n', "line 2 .* takes in the next rows"),
        ("a.txt", "\n", "no rows"),
        ("a.json", "// a note\n[1]", "line 1: not valid JSON"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, content)


def test_a_wider_row_does_not_displace_the_header(tmp_path):
    rows = read(tmp_path, "a.csv", "text,type\nHi,hello\nWhere, when?,question\nOk,end\n")
    assert [(row.fields["text"], bool(row.error)) for row in rows] == [
        ("Hi", False),
        ("Where", True),
        ("Ok", False),
    ]


def test_quotes_are_text_in_a_tsv_file_that_does_not_quote(tmp_path):
    texts = ['"Never again', "Fine", 'A 12"', '"Best" ever']
    content = "text\tid\n" + "".join(f"{text}\t{n}\n" for n, text in enumerate(texts))
    assert [row.fields["text"] for row in read(tmp_path, "a.tsv", content)] == texts
