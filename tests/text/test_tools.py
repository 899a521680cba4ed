from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.text.tools import MARKERS, syntax_of
from causeway.text.tools.splitter import Parts, Splitter
from causeway.text.tools.syntax import ToolCall

F, G = ToolCall("f", '{"a": "}\\"", "b": {"c": 1}}'), ToolCall("g", "{}")
CALL_F, CALL_G = (f'{{"name": "{call.name}", "arguments": {call.arguments}}}' for call in (F, G))
CASES = {
    f"Sure.\n<tool_call>\n{CALL_F}\n</tool_call>\n<tool_call>\n{CALL_G}\n</tool_call>": Parts(
        "", "Sure.", [F, G]
    ),
    CALL_F.replace("arguments", "parameters"): Parts(calls=[F]),
    f"<|python_tag|>{CALL_F}; {CALL_G}": Parts(calls=[F, G]),
    f'[TOOL_CALLS] [{CALL_F[:-1]}, "id": "x"}}, {CALL_G}]': Parts(calls=[F, G]),
    f"[TOOL_CALLS]f[ARGS]{F.arguments}[TOOL_CALLS]g[ARGS]{{}}": Parts(calls=[F, G]),
    '<tool_call>{"arguments": {}, "name": "g"}</tool_call> Done': Parts("", "Done", [G]),
    f"<think>\nHm <tool_call>\n</think>\n\n[{CALL_G}]": Parts("Hm <tool_call>", "", [G]),
    "<think>cut off </thi": Parts("cut off </thi"),
    '{"name": "Ann", "age": 3}': Parts(content='{"name": "Ann", "age": 3}'),
    "[1, 2] <tool_call> no, <think> <tool": Parts(content="[1, 2] <tool_call> no, <think> <tool"),
}


def split(pieces, tools=("f", "g"), thinking=False):
    splitter = Splitter(syntax_of(""), tools, thinking)
    for piece in pieces:
        splitter.add(piece)
    splitter.finish()
    return splitter.parts


@pytest.mark.parametrize("text", CASES)
def test_each_form(text):
    assert split([text]) == CASES[text]


@pytest.mark.parametrize(
    ("template", "name"),
    [("{{ '[TOOL_CALLS]' }}", "Mistral"), ("<|python_tag|>", "Llama"), ("{{ m }}", "Hermes")],
)
def test_a_syntax_is_known_by_its_template(template, name):
    assert type(syntax_of(template)).__name__ == name


def test_a_thought_that_the_prompt_opened():
    assert split(["Hm.</think>\n\nYes "], (), thinking=True) == Parts("Hm.", "Yes ")


fragments = st.sampled_from([*CASES, *MARKERS, CALL_F, "{", "}", "[", '"', " ", "a"])


@given(st.lists(fragments, max_size=5).map("".join), st.lists(st.integers(0, 200)))
def test_the_cuts_do_not_matter(text, cuts):
    edges = [0, *sorted(cuts), None]
    assert split(text[a:b] for a, b in pairwise(edges)) == split([text])


@given(st.text("<think/> a{[\n").filter(lambda text: not text.lstrip().startswith("<think>")))
def test_without_tools_or_thoughts_text_is_untouched(text):
    assert split([text], tools=()) == Parts(content=text)
