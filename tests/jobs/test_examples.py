"""The prompts that the rows of a data set stand for."""

import csv
import hashlib
import json

import pytest

from causeway.cli.main import make_app
from causeway.jobs.payloads import Payloads
from causeway.jobs.rows import InputError
from causeway.jobs.source import Source
from testbed import tiny

USER = {"role": "user", "content": "Hi"}
GOLD = {"role": "assistant", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "tide"}}]


def write(path, rows):
    if path.suffix == ".parquet":
        pyarrow = pytest.importorskip("pyarrow")
        pytest.importorskip("pyarrow.parquet").write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            cells = ([v if isinstance(v, str) else json.dumps(v) for v in r.values()] for r in rows)
            csv.writer(file).writerows([rows[0], *cells])
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture(params=[".jsonl", ".csv", ".parquet"])
def payloads(request, tmp_path):
    def read(*rows, column=None, **options):
        source = Source(write(tmp_path / f"in{request.param}", list(rows)), column)
        maker = Payloads(source, **options)
        return [maker.of(row, 0) for row in source]

    return read


def prompts(payloads):
    return [one.get("messages") or one["inputs"] for one in payloads]


def test_a_last_assistant_turn_stays_out_of_the_prompt(payloads):
    rows = [{"messages": [USER, GOLD]}, {"messages": [USER, GOLD, USER]}]
    assert prompts(payloads(*rows)) == [[USER], [USER, GOLD, USER]]


def test_it_stays_in_if_it_is_to_be_continued_or_scored(payloads):
    row = {"messages": [USER, GOLD]}
    asked = {"chat_template_kwargs": {"continue_final_message": True}}
    (continued,) = payloads(row | {"continue_final_message": True})
    assert (prompts([continued]), continued["parameters"]) == ([[USER, GOLD]], asked)
    assert prompts(payloads(row, parameters=asked)) == [[USER, GOLD]]
    assert prompts(payloads(row, keeps_reference=True)) == [[USER, GOLD]]


def test_an_instruction_comes_with_its_input(payloads):
    rows = [{"instruction": "Add.", "input": text, "output": "3"} for text in ("1, 2", "")]
    assert prompts(payloads(*rows)) == ["Add.\n\n1, 2", "Add."]
    assert prompts(payloads(rows[0], column="input")) == ["1, 2"]
    assert prompts(payloads({"instruction": "Hi", "system": "Be kind."})) == [
        [{"role": "system", "content": "Be kind."}, USER]
    ]


def test_messages_and_tools_may_be_json_text(payloads):
    (found,) = payloads({"messages": json.dumps([USER]), "tools": json.dumps(TOOLS)})
    assert prompts([found]) == [[USER]]
    assert (found["parameters"], "tools" in found) == (
        {"chat_template_kwargs": {"tools": TOOLS}},
        False,
    )


def test_json_that_is_no_conversation_stays_text(payloads):
    texts = ['[{"name": "Ann"}]', "[{ what is a role?"]
    assert prompts(payloads(*({"text": text} for text in texts))) == texts


def test_no_call_gets_the_keys_of_another(payloads):
    def chat(**arguments):
        call = {"function": {"name": "tide", "arguments": arguments}}
        return [{"role": "assistant", "tool_calls": [call]}, USER]

    chats = [chat(port="Brest"), chat(days=2)]
    assert prompts(payloads(*({"messages": one} for one in chats))) == chats


def test_two_columns_that_could_be_the_prompt_stop_the_job(payloads):
    row = {"question": "Why?", "text": "A passage."}
    with pytest.raises(InputError, match="'question' and 'text' could each be the prompt"):
        payloads(row)
    assert prompts(payloads(row, column="text")) == ["A passage."]
    assert prompts(payloads(row, context_column="question")) == ["A passage."]


def batch(*arguments):
    make_app(["batch"])(["batch", *map(str, arguments)], standalone_mode=False)


def test_a_row_may_lose_earlier_turns_but_never_part_of_its_last(tiny_folder, tmp_path):
    long = {"role": "user", "content": "#" * 200}
    rows = [{"messages": [long, GOLD, USER]}, {"messages": [long]}, {"inputs": "#" * 200}]
    files = (
        "--input",
        write(tmp_path / "in.jsonl", rows),
        "--output",
        output := tmp_path / "o.csv",
    )
    batch(tiny_folder, *files, "--handler", "chat", "--max-context", 100, "--max-new-tokens", 1)
    first, *others = csv.DictReader(output.read_text("utf-8-sig").splitlines())
    assert int(first["trimmed_tokens"]) > 200
    assert ["no room in the context" in row["error"] for row in others] == [True, True]


def test_a_version_1_table_goes_on_under_its_own_header(tiny_folder, tmp_path, monkeypatch):
    source = tmp_path / "in.jsonl"
    source.write_bytes('{"messages": [{"role": "user", "content": "é"}]}\n'.encode("cp1252") * 2)
    job = (tiny_folder, "--input", source, "--output", output := tmp_path / "o.csv")
    job += ("--handler", "chat", "--max-new-tokens", 1, "--seed", 0, "--encoding", "cp1252")
    with monkeypatch.context() as patch:  # as version 1 wrote it, with no trimmed_tokens
        patch.setattr("causeway.handlers.text.ChatDialect.trim", "nothing")
        batch(*job)
    whole = output.read_bytes()
    output.write_bytes(kept := b"".join(whole.splitlines(keepends=True)[:2]))
    journal = json.loads((path := tmp_path / "o.csv.causeway").read_text())
    old = {k: v for k, v in journal["job"].items() if k not in ("engine options", "encoding")}
    progress = {"rows": 1, "bytes": len(kept), "sha256": hashlib.sha256(kept).hexdigest()}
    tiny.edit_json(path, version=1, job=old, finished=False, **progress)
    batch(*job)
    assert output.read_bytes() == whole
