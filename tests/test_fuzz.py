"""The parsers that we wrote, on scrambled input: each gives a result or one of our own errors.

FUZZ_EXAMPLES=100000 makes it a long run.
"""

import contextlib
import json
import os

from hypothesis import given, settings
from hypothesis import strategies as st

from causeway import CausewayError
from causeway.checkpoint.folder import Folder
from causeway.checkpoint.formats import read_tensors
from causeway.checkpoint.tensors import STORAGE
from causeway.jobs.source import Source
from causeway.math.answers import read_solution
from causeway.math.equality import as_number, normalise
from causeway.text.reasoning import CHANNELS
from causeway.text.tools import channels, samples
from causeway.text.tools.parser import ReplyFormat, ReplyParser

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 150)))


def scramble(*pieces):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=30).map("".join)


JSON = [
    *'{}[]":,\\ \n',
    '"name"',
    '"arguments"',
    '"f"',
    '{"name": "f", ',
    "null",
    "1e999",
    "[" * 999,
]


CALLS = "".join(samples.USUAL).replace(samples.NAMES[0], "f")
MARKS = sorted({*samples.UNIT.findall(CALLS + channels.MARKS), "<think>", "</think>", "[f("})


@fuzz
@given(scramble(*JSON, *MARKS, CALLS, ";", "9" * 5000), st.sampled_from([None, CHANNELS]))
def test_tool_calls(text, thinking):
    parser = ReplyParser(ReplyFormat(thinking), {"f": None})
    parser.add(text)
    parser.finish()
    assert {call.name for call in parser.parts.calls} <= {"f"}


@fuzz
@given(
    scramble(
        *"{}$.,/-%^0 \n", r"\boxed{", r"\frac{", r"\text{", "The answer is ", "1", "e9", "9" * 5000
    )
)
def test_boxed_answers(text):
    answer = read_solution(text).answer
    assert answer is None or answer.strip()
    as_number(normalise(answer or text))


@fuzz
@given(
    scramble(*JSON, *";\t\r\ufeff", "text", "sep=", '{"text": "a"}', "9" * 5000),
    st.sampled_from([".csv", ".tsv", ".json", ".jsonl", ".txt"]),
    st.sampled_from(["utf-8", "utf-16", "cp1252"]),
)
def test_tables(tmp_path_factory, text, suffix, encoding):
    path = tmp_path_factory.getbasetemp() / f"fuzz{suffix}"
    path.write_bytes(text.encode(encoding, "replace"))
    with contextlib.suppress(CausewayError):
        source = Source(path)
        assert len(list(source)) == source.count


numbers = st.integers(0, 4) | st.sampled_from([-1, 8, 16, 2**62, 1.5, None, "1"])
entries = st.fixed_dictionaries(
    {
        "dtype": st.sampled_from([*STORAGE, "I8", "BOOL", "F4", "F8_E4M3", "C64", "", 1]),
        "shape": st.lists(numbers, max_size=3),
        "data_offsets": st.tuples(st.sampled_from([0, 4, 8]), numbers),
    }
)


@fuzz
@given(st.dictionaries(st.sampled_from("ab"), entries), st.sampled_from([0, 2, 4, 8, 16]))
def test_checkpoint_headers(tmp_path_factory, described, size):
    folder = tmp_path_factory.getbasetemp() / "fuzz"
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text("{}")
    header, data = json.dumps(described).encode(), bytes(range(size))
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data)
    with contextlib.suppress(CausewayError):
        for name, tensor in read_tensors(Folder.find(folder)).items():
            if tensor.dtype in STORAGE and tensor.shape and all(tensor.shape):
                assert tensor.read().tobytes() == data[slice(*described[name]["data_offsets"])]
