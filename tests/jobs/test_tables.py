"""Labelling a table: templates, choices, Parquet and workbooks."""

import csv
import datetime
import json

import pytest

from causeway.base.errors import CausewayError
from causeway.cli.main import make_app
from causeway.jobs.journal import Output
from causeway.jobs.source import Source

openpyxl = pytest.importorskip("openpyxl")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

DAY = datetime.date(2024, 3, 1)
HEADER = ["Review", "day", "stars"]
ROWS = [["Fine {day}", DAY, 5], ["=1+1", DAY, None], ["{0.__class__}", DAY, 2]]
LABELLING = ("--template", "On {day}, {{{review}}}?", "--choices", "good, bad")


@pytest.fixture
def batch(tiny_folder):
    def run(source, output, *flags):
        arguments = ["batch", tiny_folder, "--input", source, "--output", output, *flags]
        return make_app(["batch"])(list(map(str, arguments)), standalone_mode=False)

    return run


def save(path, margin=(), above=(), **other_sheets):
    book = openpyxl.Workbook()
    for name, rows in other_sheets.items():
        sheet = book.create_sheet(name, 0)
        for row in rows:
            sheet.append(row)
    for row in [*above, *([*margin, *cells] for cells in (HEADER, ROWS[0], [], *ROWS[1:]))]:
        book["Sheet"].append(row)
        for cell in book["Sheet"][book["Sheet"].max_row]:
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    book.save(path)
    return path


def test_labels_come_from_the_filled_template(batch, tiny_llm, tmp_path):
    batch(save(tmp_path / "in.xlsx"), tmp_path / "out.jsonl", *LABELLING)
    for line, row in zip((tmp_path / "out.jsonl").read_text().splitlines(), ROWS, strict=True):
        chat = [{"role": "user", "content": "On 2024-03-01, {" + row[0] + "}?"}]
        found = tiny_llm.classify(chat, ["good", "bad"])
        chances = {f"probability_{label}": p for label, p in found.probabilities.items()}
        cells = {"Review": row[0], "day": "2024-03-01", "stars": row[2]}
        assert json.loads(line) == cells | {"label": found.label} | chances


@pytest.mark.parametrize(
    "untidy",
    [
        {"above": [["Review"], [], ["Saved in March", None, 3]]},
        {"margin": [None, None], "above": [[], []]},
        {"Notes": [["Nothing", "here"]], "Empty": []},
    ],
)
def test_a_workbook_as_people_save_it(tmp_path, untidy):
    found = Source(save(tmp_path / "in.xlsx", **untidy), "review")
    expected = [dict(zip(HEADER, row, strict=True)) | {"day": "2024-03-01"} for row in ROWS]
    assert [row.fields for row in found] == expected


def test_two_tables_need_a_choice(tmp_path):
    path = save(tmp_path / "in.xlsx", April=[["review"], ["Late"]])
    with pytest.raises(CausewayError, match="choose one with --sheet"):
        Source(path, "review")
    assert [row.fields for row in Source(path, "review", sheet="April")] == [{"review": "Late"}]


@pytest.mark.parametrize("name", ["in.xlsx", "in.parquet"])
def test_a_damaged_file_is_named(tmp_path, name):
    (tmp_path / name).write_text("text\nHello")
    with pytest.raises(CausewayError, match="cannot be read as"):
        Source(tmp_path / name)


def test_a_workbook_keeps_its_types_and_runs_no_formula(batch, tmp_path):
    batch(
        save(tmp_path / "in.xlsx"),
        tmp_path / "out.xlsx",
        "--column",
        "review",
        "--max-new-tokens",
        40,
    )
    header, *rows = openpyxl.load_workbook(tmp_path / "out.xlsx").active.rows
    assert [cell.value for cell in header[:4]] == [*HEADER, "generated_text"]
    midnight = datetime.datetime.combine(DAY, datetime.time())
    assert [[cell.value for cell in row[:3]] for row in rows] == [
        [a, midnight, c] for a, _, c in ROWS
    ]
    assert "f" not in {cell.data_type for row in rows for cell in row}


def test_parquet_keeps_its_types(batch, tmp_path):
    table = pyarrow.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True)))
    table = table.set_column(2, "stars", table["stars"].cast("int8"))
    parquet.write_table(table, tmp_path / "in.parquet")
    for name in ("out.parquet", "out.csv"):
        batch(tmp_path / "in.parquet", tmp_path / name, *LABELLING)
    written = parquet.read_table(tmp_path / "out.parquet")
    assert written.select(HEADER).equals(table)
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert written["probability_good"].to_pylist() == [float(r["probability_good"]) for r in rows]


@pytest.mark.parametrize(
    ("flags", "cell", "message"),
    [
        (("--column", "other"), b"Fine", "'other' of .* holds bytes: save it as strings"),
        (("--template", "{text} {other}"), b"Fine", "holds bytes.*--template"),
        ((), pyarrow.scalar(2**31 - 1, "date32"), "outside the years 1 to 9999"),
        ((), pyarrow.scalar(2**62, "timestamp[us]"), "outside the years 1 to 9999"),
    ],
)
def test_parquet_cells_that_cannot_be_used_are_named(batch, tmp_path, flags, cell, message):
    parquet.write_table(pyarrow.table({"text": ["Hi"], "other": [cell]}), tmp_path / "in.parquet")
    with pytest.raises(CausewayError, match=message):
        batch(tmp_path / "in.parquet", tmp_path / "out.jsonl", *flags)


def test_bytes_beside_the_text_are_copied_as_hex(batch, tmp_path):
    parquet.write_table(pyarrow.table({"text": ["Hi"], "id": [b"\xff"]}), tmp_path / "in.parquet")
    batch(tmp_path / "in.parquet", tmp_path / "out.jsonl", "--max-new-tokens", 1)
    assert json.loads((tmp_path / "out.jsonl").read_text())["id"] == "ff"


def test_a_folder_of_parts_is_named(tmp_path):
    (folder := tmp_path / "in.parquet").mkdir()
    with pytest.raises(CausewayError, match="is a folder: run one job for each file"):
        Source(folder)


@pytest.mark.parametrize("suffix", [".xlsx", ".parquet"])
def test_a_typed_output_resumes(batch, tmp_path, monkeypatch, capsys, suffix):
    source, whole, resumed = save(tmp_path / "in.xlsx"), *(tmp_path / (n + suffix) for n in "ab")
    batch(source, whole, *LABELLING)
    write = Output.write

    def interrupted(output, data, **counts):
        if output.rows == 2:
            output.save()
            raise OSError(28, "No space left on device")
        write(output, data, **counts)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", interrupted)
        with pytest.raises(CausewayError, match="No space"):
            batch(source, resumed, *LABELLING)
    assert not resumed.exists()
    batch(source, resumed, *LABELLING)
    assert "2 from an earlier run" in capsys.readouterr().err
    assert list(Source(resumed, "review")) == list(Source(whole, "review"))
    resumed.write_text("edited")
    batch(source, resumed, *LABELLING)
    assert resumed.read_text() == "edited"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--template", "{review} {rating}"], "no column named rating"),
        (["--template", "{review"], "write a brace as"),
        (["--template", "Plain"], "must name columns"),
        (["--column", "review", "--choices", "good"], "two or more"),
        ([*LABELLING, "--temperature", 1], "leave out temperature"),
    ],
)
def test_mistakes_show_before_the_job(batch, tmp_path, flags, message):
    with pytest.raises(CausewayError, match=message):
        batch(save(tmp_path / "in.xlsx"), tmp_path / "out.csv", *flags)


def test_ones_own_handler_runs_over_a_file(batch, tmp_path):
    (file := tmp_path / "handler.py").write_text(
        "class EndpointHandler:\n    def __init__(self, path): ...\n"
        "    def __call__(self, data): return {'share': 1 / len(data.pop('inputs'))}\n"
    )
    (source := tmp_path / "in.jsonl").write_text('{"inputs": "ab"}\n{"inputs": ""}\n')
    assert batch(source, tmp_path / "out.jsonl", "--handler", file) == 3
    assert list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())) == [
        {"inputs": "ab", "reply": {"share": 0.5}},
        {"inputs": "", "error": "line 2: the handler raised ZeroDivisionError: division by zero"},
    ]


def sheet_of(path, rows, merged=(), **formats):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cell, shown in formats.items():
        book.active[cell].number_format = shown
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def test_a_cell_is_read_as_shown_and_copied_with_its_value(batch, tmp_path):
    rows = [["text", "zip", "share"], ["Tern", 501, 0.6251], [None, 7, 1234.5]]
    formats = {"B2": "00000", "C2": "0.0%", "C3": '"$"#,##0.00'}
    source = sheet_of(tmp_path / "in.xlsx", rows, ["A2:A3"], **formats)
    assert [list(row.fields.values()) for row in Source(source)] == [
        ["Tern", "00501", "62.5%"],
        ["Tern", 7, "$1,234.50"],
    ]
    batch(source, tmp_path / "out.xlsx", "--max-new-tokens", 1)
    copied = openpyxl.load_workbook(tmp_path / "out.xlsx").active["C2"]
    assert (copied.value, copied.number_format) == (0.6251, "0.0%")


def test_an_error_or_a_bare_formula_fails_the_row_that_uses_it(batch, tmp_path):
    rows = [["text", "note"], ["#N/A", 1], ["=A1", 2], ["fine", "#DIV/0!"]]
    batch(sheet_of(tmp_path / "in.xlsx", rows), out := tmp_path / "o.jsonl", "--max-new-tokens", 1)
    errors = [json.loads(line).get("error", "") for line in out.read_text().splitlines()]
    assert ("error #N/A" in errors[0], "no result" in errors[1], errors[2]) == (True, True, "")


def test_a_workbook_is_never_replaced_without_overwrite(batch, tmp_path):
    first = sheet_of(tmp_path / "a.xlsx", [["text"], ["a"]])
    batch(first, output := tmp_path / "r.xlsx", "--max-new-tokens", 1)
    book = openpyxl.load_workbook(output)
    book.create_sheet("Mine")
    book.save(output)
    edited = output.read_bytes()
    batch(first, output, "--max-new-tokens", 1)
    (tmp_path / "r.xlsx.rows.jsonl").unlink()
    with pytest.raises(CausewayError, match="--overwrite"):
        batch(sheet_of(tmp_path / "b.xlsx", [["text"], ["b"]]), output, "--max-new-tokens", 1)
    assert output.read_bytes() == edited


def test_an_interrupted_rerun_leaves_a_finished_workbook_job_finished(batch, tmp_path, monkeypatch):
    job = (
        sheet_of(tmp_path / "a.xlsx", [["text"], ["a"]]),
        tmp_path / "r.xlsx",
        "--max-new-tokens",
        1,
    )
    batch(*job)
    journal = (tmp_path / "r.xlsx.rows.jsonl.causeway").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(Output, "save", lambda *_, **__: (_ for _ in ()).throw(OSError()))
        with pytest.raises(CausewayError):
            batch(*job)
    assert (tmp_path / "r.xlsx.rows.jsonl.causeway").read_text() == journal
    assert not batch(*job)


def test_a_number_is_no_formula_and_json_has_no_nan(batch, tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"text": "a", "score": [NaN, 1]}\n')
    batch(source, tmp_path / "o.csv", "--choices", "-2,-1")
    (row,) = csv.DictReader((tmp_path / "o.csv").read_text("utf-8-sig").splitlines())
    assert row["label"] in ("-2", "-1")
    batch(source, tmp_path / "o.jsonl", "--max-new-tokens", 1)
    assert '"score": [null, 1]' in (tmp_path / "o.jsonl").read_text()


def test_a_job_does_not_resume_in_another_context(batch, tmp_path):
    (source := tmp_path / "in.txt").write_text("a\n")
    job = (source, tmp_path / "o.jsonl", "--max-new-tokens", 1)
    batch(*job, "--max-context", 64)
    with pytest.raises(CausewayError, match="begun with another max_context"):
        batch(*job, "--max-context", 128)


def test_a_far_cell_adds_one_column(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in (["text"], ["a"], ["b"]):
        book.active.append(row)
    book.active["XFD2"] = "note"
    book.save(tmp_path / "far.xlsx")
    assert [len(row.fields) for row in Source(tmp_path / "far.xlsx")] == [2, 2]


def test_nanoseconds_are_kept_with_or_without_pandas(batch, tmp_path):
    pyarrow, parquet = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet"))
    instant = pyarrow.timestamp("ns")
    columns = {"text": ["a"], "fine": pyarrow.array([10**18 + 1], instant)}
    columns["round"] = pyarrow.array(
        [[{"at": 10**18}]], pyarrow.list_(pyarrow.struct({"at": instant}))
    )
    parquet.write_table(pyarrow.table(columns), source := tmp_path / "in.parquet")
    (row,) = Source(source)
    assert row.fields["fine"] == "2001-09-09 01:46:40.000000001"
    assert type(row.fields["round"][0]["at"]) is datetime.datetime
    batch(source, tmp_path / "out.parquet")
    assert parquet.read_table(tmp_path / "out.parquet")["fine"].equals(
        parquet.read_table(source)["fine"]
    )
