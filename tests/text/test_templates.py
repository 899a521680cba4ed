"""A conversation reaches the prompt whole, in the form that its template reads."""

import json

import pytest

from causeway import RequestError
from causeway.text.prompts import Chat
from testbed import tiny
from tests.support import command
from tests.support.templates import TOOLS, chat_template, turns

PARTS = "{% for p in m.content %}<{{ p.text }}>{% endfor %}"
EITHER = "{% if m.content is string %}<{{ m.content }}>{% else %}" + PARTS + "{% endif %}"
KEYWORDS = "{{ c.function.name }}{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %};"  # noqa: E501


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def history(*arguments, text=None):
    calls = [
        {"id": f"call_0123456789{n}", "function": {"name": "tide", "arguments": given}}
        for n, given in enumerate(arguments)
    ]
    results = [said("tool", f"r{n}", tool_call_id=call["id"]) for n, call in enumerate(calls)]
    return [said("user", "Q"), said("assistant", text, tool_calls=calls), *results]


def refusing(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"


def render(source, messages, **variables):
    variables = {"add_generation_prompt": False} | variables
    return chat_template(source).render(Chat.parse(messages).messages, variables)


@pytest.mark.parametrize(
    ("body", "of_string", "of_parts"),
    [("<{{ m.content }}>", "<a>", "<a\nb>"), (PARTS, "<a>", "<a><b>"), (EITHER, "<a>", "<a><b>")],
)
def test_content_takes_the_templates_form(body, of_string, of_parts):
    parts = [{"type": "text", "text": text} for text in "ab"]
    assert render(turns(body), [said("user", "a")]) == f"(user) {of_string}</s>"
    assert render(turns(body), [said("user", parts)]) == f"(user) {of_parts}</s>"


@pytest.mark.parametrize(
    "source",
    [
        turns(refusing("m.role == 'system'") + "{{ m.content }}"),
        turns("{{ m.content if m.role != 'system' }}"),
    ],
)
def test_a_system_message_that_would_be_lost_opens_the_users_turn(source):
    assert render(source, [said("system", "S"), said("user", "Q")]) == "(user) S\n\nQ</s>"


def test_turns_are_merged_for_a_template_that_wants_them_to_alternate():
    source = turns(refusing("(m.role == 'user') != loop.index is odd") + "{{ m.content }}")
    assert render(source, [said("user", "a"), said("user", "b")]) == "(user) a\n\nb</s>"


def test_text_that_no_form_gets_into_the_prompt_is_an_error():
    source = turns("{{ m.content if m.role in ['user', 'assistant'] }}")
    with pytest.raises(RequestError, match="leaves the text of a 'narrator' message out"):
        render(source, [said("narrator", "a"), said("user", "a")])


@pytest.mark.parametrize(
    "head", ["Mind the garden tools.", "{% if messages | length == 1 %}{{ tools }}{% endif %}"]
)
def test_tools_that_a_template_does_not_list_are_described(head):
    chat = [said("system", "S"), said("user", "Q")]
    assert json.dumps(TOOLS[0]["function"]) in render(turns(head=head), chat, tools=TOOLS)


@pytest.mark.parametrize(
    ("given", "shown"),
    [('{"days": 2}', " days=2"), ({"days": 2}, " days=2"), ('{"po', ' arguments={"po')]
    + [(empty, "") for empty in ("", "null", None)],
)
def test_any_arguments_render(given, shown):
    assert f"(assistant) tide{shown};</s>" in render(
        turns(calls=("", KEYWORDS, "")), history(given)
    )


@pytest.mark.parametrize(
    "call",
    [
        "{{ '' + c.function.arguments }}",
        "{{ c.function.arguments }}",
        "{{ c.function.arguments | tojson }}",
    ],
)
@pytest.mark.parametrize("given", ['{"days": 2}', {"days": 2}])
def test_arguments_are_json_once(call, given):
    source = turns(calls=("", "{{ c.function.name }}" + call, ""))
    assert '(assistant) tide{"days": 2}</s>' in render(source, history(given))


def test_ids_are_shortened_alike_in_a_call_and_its_result():
    call = refusing("c.id | length != 9") + "{{ c.id }} {{ c.function | tojson }}"
    text = render(turns("{{ m.tool_call_id }}{{ m.content }}", calls=("", call, "")), history("{}"))
    identity = text.partition("(assistant) ")[2][:9]
    assert text.endswith(f"(tool) {identity}r0</s>")


def test_calls_and_text_are_parted_for_a_template_that_takes_one_at_a_time():
    body = refusing("m.tool_calls and m.tool_calls[1:]") + "{{ m.content if not m.tool_calls }}"
    text = render(
        turns(body, calls=("", KEYWORDS, "")), history({"days": 1}, {"days": 2}, text="T")
    )
    assert text.split("</s>")[1:-1] == [
        *("(assistant) T", "(assistant) tide days=1;", "(tool) r0"),
        *("(assistant) tide days=2;", "(tool) r1"),
    ]


def test_calls_that_a_template_does_not_render_become_text_once():
    text = render(turns(), history({"port": "Bergen"}), tools=TOOLS)
    assert text.count("Bergen") == 1
    assert "(user) <tool_response>\nr0" in text


def test_reasoning_goes_under_the_templates_key():
    chat = [said("user", "Q"), said("assistant", "A", reasoning="R")]
    assert render(turns("{{ m.thinking }}{{ m.content }}"), chat).endswith("(assistant) RA</s>")


@pytest.mark.parametrize(
    ("body", "end"), [("{{ m.content }}", "It is "), ("{{ m.content | trim }}", "It is")]
)
def test_a_final_message_is_left_open(body, end):
    chat = [said("user", "It is "), said("assistant", "It is ")]
    assert render(turns(body), chat, continue_final_message=True).endswith(f"(assistant) {end}")


@pytest.mark.parametrize("kind", ["input_audio", "video", "file"])
def test_other_media_are_refused(kind):
    with pytest.raises(RequestError, match=r"content\[0\] is of type .*only text and images"):
        Chat.parse([said("user", [{"type": kind}])])


def test_inspect_shows_the_prompt_and_the_findings(tmp_path):
    folder = tiny.random_model(tmp_path)
    (folder / "model.safetensors").unlink()
    shown = command("inspect", folder, "--prompt", "Hi", "--chat-template", turns(PARTS)).stdout
    facts = {line[:13].strip(): line[13:] for line in shown.splitlines()}
    assert facts["prompt"] == repr("(user) <Hi></s>(assistant) ")
    assert (facts["content"], facts["tools"]) == ("parts", "listed by the template")
    count, ids = facts["token ids"].split(": ")
    assert int(count) == len(ids.split()) > 3
