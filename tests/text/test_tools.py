import json
import re
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.service.parameters import Parameters
from causeway.service.request import Request
from causeway.text.prompts import Chat
from causeway.text.reasoning import CHANNELS, thinking_of
from causeway.text.tools import samples
from causeway.text.tools.arguments import ToolCall
from causeway.text.tools.choice import ToolChoice
from causeway.text.tools.parser import Parts, ReplyFormat, ReplyParser
from tests.support.templates import TOOLS, chat_template, turns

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


def split(pieces, tools=("f", "g"), form=None, prompt=""):
    schemas = tools if isinstance(tools, dict) else dict.fromkeys(tools)
    parser = ReplyParser(form or ReplyFormat(), schemas, prompt)
    for piece in pieces:
        parser.add(piece)
    parser.finish()
    return parser.parts


def split_everywhere(text, *arguments, **options):
    whole = split([text], *arguments, **options)
    for pieces in (text, *((text[:at], text[at:]) for at in range(len(text)))):
        assert split(pieces, *arguments, **options) == whole
    return whole


@pytest.mark.parametrize("text", CASES)
def test_each_form(text):
    assert split([text]) == CASES[text]


# What stands before the calls, each call, and what follows them.
SYNTAXES = {
    "objects": (
        "<calls>[",
        '{"id": "INDEX", "tool_name": "NAME", "parameters": JSON}COMMA',
        "]</calls>",
    ),
    "qwen-coder": (
        "",
        "<tool_call>\n<function=NAME>\nEACH<parameter=KEY>\nVALUE\n</parameter>\nEND"
        "</function>\n</tool_call>",
        "",
    ),
    "glm": ("", "<call>NAMEEACH<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>END</call>", ""),
    "typed tags": (
        "<x:calls>",
        '<invoke name="NAME">EACH<p name="KEY" text="{{ v is string }}">VALUE</p>END</invoke>',
        "</x:calls>",
    ),
    "mistral": ("", "[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON", ""),
    "numbered": ("<|calls|>", "<|call|>functions.NAME:INDEX<|with|>JSON<|/call|>", "<|/calls|>"),
    "fenced": (
        "<｜begin｜>",
        "<｜call｜>function<｜sep｜>NAME\n```json\nJSON\n```<｜end｜>",
        "<｜done｜>",
    ),
    "python": ("[", "NAME(EACHKEY={{ v | tojson }}COMMAEND)COMMA", "]"),
}
JINJA = {
    "NAME": "{{ c.function.name }}",
    "JSON": "{{ c.function.arguments | tojson }}",
    "EACH": "{% for k, v in c.function.arguments.items() %}",
    "KEY": "{{ k }}",
    "VALUE": "{{ v if v is string else v | tojson }}",
    "END": "{% endfor %}",
    "INDEX": "{{ loop.index0 }}",
    "COMMA": "{{ ', ' if not loop.last }}",
}
CALLS = [
    ("tide", {"port": 'Å "b"\n <c> {d', "code": "12", "days": 2, "near": [True, None, {"a": 1.5}]}),
    ("clock", {}),
]
SCHEMAS = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}


def parsed(parts):
    return [(call.name, json.loads(call.arguments)) for call in parts.calls]


@pytest.mark.parametrize("name", SYNTAXES)
def test_what_a_template_renders_is_read_back(name):
    before, call, after = SYNTAXES[name]
    call = re.sub("|".join(JINJA), lambda slot: JINJA[slot[0]], call)
    template = chat_template(turns(calls=(before, call, after)))
    calls = [{"id": "a1b2c3d4e", "function": {"name": n, "arguments": a}} for n, a in CALLS]
    chat = Chat.parse([{"role": "assistant", "tool_calls": calls}])
    text = template.render(chat.messages, {"add_generation_prompt": False})
    reply = text.removeprefix("(assistant) ").removesuffix("</s>")
    parts = split_everywhere(reply, SCHEMAS, template.reply_format)
    assert (parsed(parts), parts.content) == (CALLS, "")


def test_strings_between_quote_marks():
    sample = "<|call>call:{}{{Qz7akey:<|q|>Qz7value<|q|>,Qz7bkey:7357}}<call|>"
    form = ReplyFormat(sample="".join(map(sample.format, samples.NAMES)))
    said = 'Hm.<|call>call:tide{near:[{a:1},<|q|>b:"<|q|>],port:<|q|>}<|q|>}<call|>'
    parts = split_everywhere(said, SCHEMAS, form)
    assert parsed(parts) == [("tide", {"near": [{"a": 1}, 'b:"'], "port": "}"})]
    assert parts.content == "Hm."


@pytest.mark.parametrize("sample", samples.USUAL)
def test_the_usual_syntaxes_are_read_whatever_the_template(sample):
    parts = split_everywhere(sample, samples.NAMES)
    assert parsed(parts) == [(name, samples.ARGUMENTS) for name in samples.NAMES]
    assert parts.content == ""


def test_channels():
    said = (
        "<|channel|>analysis<|message|>Look.<|end|>"
        "<|start|>assistant<|channel|>commentary<|message|>One moment.<|end|>"
        "<|start|>assistant to=functions.g<|channel|>commentary <|constrain|>json<|message|>{}"
    )
    assert split_everywhere(said, form=ReplyFormat(CHANNELS)) == Parts("Look.", "One moment.", [G])


@pytest.mark.parametrize(
    "marks", ["<think> </think>", "[THINK] [/THINK]", "<seed:think> </seed:think>"]
)
def test_a_familys_thoughts_whoever_opens_them(marks):
    start, end = marks.split()
    form = ReplyFormat(thinking_of(f"{{{{ '{marks}' }}}}"))
    for opening, prompt in ((start, "Hi"), ("", f"Hi{start}\n")):
        found = split_everywhere(f"{opening}Hm.{end}\n\nYes ", (), form, prompt)
        assert found == Parts("Hm.", "Yes ")


MARKS = samples.UNIT.findall("".join(samples.USUAL))
fragments = st.sampled_from([*CASES, *sorted(set(MARKS)), CALL_F, "f", "a"])


@given(st.lists(fragments, max_size=5).map("".join), st.lists(st.integers(0, 200)))
def test_the_cuts_do_not_matter(text, cuts):
    edges = [0, *sorted(cuts), None]
    assert split(text[a:b] for a, b in pairwise(edges)) == split([text])


@given(st.text("<think/> a{[\n").filter(lambda text: not text.lstrip().startswith("<think>")))
def test_without_tools_or_thoughts_text_is_untouched(text):
    assert split([text], tools=()) == Parts(content=text)


@pytest.mark.parametrize("name", [*SYNTAXES, "bare", "channels", "none"])
def test_every_strict_call_fits_its_schema_in_any_syntax(name, tiny_llm):
    """A random model is pushed into a call, by starting its grammar after the call's opening."""
    schema = {"properties": {"days": {"enum": [1, 2]}}, "required": ["days"]}
    function = {
        "name": "tide",
        "strict": True,
        "parameters": schema | {"additionalProperties": False},
    }
    tools = ToolChoice.read([{"type": "function", "function": function}], "auto", parallel=False)
    form = ReplyFormat(CHANNELS if name == "channels" else None, is_strict=True)
    if name in SYNTAXES:
        before, call, after = SYNTAXES[name]
        call = re.sub("|".join(JINJA), lambda slot: JINJA[slot[0]], call)
        form = replace(
            chat_template(turns(calls=(before, call, after))).reply_format, is_strict=True
        )
    elif name == "bare":
        form = replace(form, sample=samples.USUAL[0])
    openings = {"channels": "<|channel|>commentary to=", "bare": '{"name": "', "python": "["}
    opening = openings.get(name) or f"Hm. {form.syntaxes[0].opener}"
    vocabulary = tiny_llm._service.vocabulary
    for seed in range(3):
        request = Request(
            ("a",), Parameters(seed=seed, temperature=1.0), grammar=tools.strict_grammar(form)
        )
        generation = tiny_llm._service.prepare(request)
        for token in vocabulary.encode(opening):
            generation.sequences[0].guide.consume(token)
        (reply,) = generation.completions()
        parts = split([opening + reply.raise_error().text], tools.callable, form)
        assert parsed(parts) in ([("tide", {"days": 1})], [("tide", {"days": 2})])
        assert parts.content in ("", "Hm.")


TIDE = {"type": "object", "$defs": {"Berth": {"enum": ["12"]}}}
TIDE["properties"] = {"port": {"type": "string"}, "days": {"type": "integer"}}
TIDE["properties"]["berth"] = {"anyOf": [{"$ref": "#/$defs/Berth"}, {"type": "null"}]}
PORT = "<function=tide>\n<parameter=port>\nBrest\n"
OBJECT = '{"name": "tide", "arguments": {"port": "Brest"}}'
BREST = {"port": "Brest"}
SLIPS = {
    f"Look.\n{PORT}</parameter>\n</function>\n</tool_call>": BREST,
    f"Look.\n{PORT}</parameter>\n</function>": BREST,
    f"Look.\n{OBJECT}\n</tool_call>": BREST,
    f"{OBJECT}\n</tool_call>": BREST,
    f"<tool_call>\n{PORT}</function>\n</tool_call>": BREST,
    f"<tool_call>\n{PORT}</function>": BREST,
    f"<tool_call>\n{PORT}<parameter=days>\n2\n</function></tool_call>": BREST | {"days": 2},
    f"<tool_call>\n{PORT}</function> x\n</parameter>": {"port": "Brest\n</function> x"},
    f"<tool_call>{PORT}</parameter><parameter=berth>12</parameter>": BREST | {"berth": "12"},
    f"<think>So.\n<tool_call>{OBJECT}</tool_call>": BREST,
    f"<think>So.\n<tool_call>{OBJECT}</tool_call></think>\n": BREST,
    f"<tool_call>{OBJECT[:-1]}</tool_call>": BREST,
    f"<tool_call>{OBJECT[:-2]}\n</tool_call>": BREST,
    f"<tool_call>{OBJECT[:-3]}": BREST,
    "<tool_call>{'name': 'tide', 'arguments': {'port': 'Brest',}}</tool_call>": BREST,
    '{"name": "tide", "arguments": {port: "a\nb \\d "c" d", x: [True, None,]}}': {
        "port": 'a\nb \\d "c" d',
        "x": [True, None],
    },
    '{"name": "tide", "arguments": "{\\"port\\": \\"Brest\\""}': BREST,
    '[tide(from="a, b=c", the-day=2)]': {"from": "a, b=c", "the-day": 2},
}


@pytest.mark.parametrize("text", SLIPS)
def test_a_slip_gives_the_call_that_was_meant(text):
    parts = split_everywhere(text, {"tide": TIDE})
    assert parsed(parts) == [("tide", SLIPS[text])]
    assert parts.content == "Look." * text.startswith("Look")


@pytest.mark.parametrize(
    "text",
    [
        "Write <function=tide> to call it.",
        "A <tool_call>tide tag would call it.",
        f"You could send {OBJECT} to it.",
        '{"name": "tide", "arguments": 5}',
    ],
)
def test_prose_is_no_call(text):
    assert split_everywhere(text, {"tide": TIDE}) == Parts(content=text)


def test_a_call_that_is_only_thought_of_is_not_made():
    thought = f"Maybe <tool_call>{OBJECT}</tool_call>"
    found = split_everywhere(f"<think>{thought}</think>No.", {"tide": TIDE})
    assert found == Parts(thought, "No.")


scraps = st.sampled_from([*"{}[]\",:'\\ \n<a1-", "\\u12", "null", "NaN", '"k": ', "<|q|>"])


@given(st.lists(scraps, max_size=25).map("".join), st.sampled_from(["", "<|q|>"]))
def test_arguments_are_always_json(rest, mark):
    head = "<|call>call:{}{{Qz7akey:<|q|>Qz7value<|q|>,Qz7bkey:7357}}<call|>"
    form = ReplyFormat(sample="".join(map(head.format, samples.NAMES)))
    opening = "<|call>call:f{" if mark else '<tool_call>{"name": "f", "arguments": {'
    whole = split([opening + rest], form=form)
    assert whole == split(opening + rest, form=form)
    assert isinstance(json.loads(whole.calls[0].arguments, parse_constant=pytest.fail), dict)


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(st.text(), values, max_size=3), st.sampled_from([None, 1]), st.booleans())
def test_valid_arguments_pass_unchanged(arguments, indent, is_ascii):
    text = json.dumps(arguments, indent=indent, ensure_ascii=is_ascii)
    assert split(f'{{"name": "f", "arguments": {text}}}').calls == [ToolCall("f", text)]


def test_a_call_that_a_limit_cut_off_does_not_look_whole():
    parser = ReplyParser(ReplyFormat(), {"tide": TIDE})
    parser.add(OBJECT[:-5])
    parser.finish(is_cut=True)
    assert parser.parts.calls == [ToolCall("tide", '{"port": "Bre')]
