"""Learning what a chat template can do, by rendering small conversations."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from causeway.text.adapting import REASONING_KEYS, Form, TemplateFeatures, adapt, with_forms
from causeway.text.messages import Message
from causeway.text.tools.samples import ARGUMENTS, CALL_IDS, NAMES, TOOLS, cut_out

# Takes messages and variables. A template that refuses them gives an empty text.
Render = Callable[[Sequence[Message], Mapping[str, Any]], str]

_TEXT = "Qz7probe"
_ASK = {"role": "user", "content": "Qz7ask"}
_ANSWER = {"role": "assistant", "content": "Qz7answer"}
_WITH_TOOLS = {"tools": TOOLS}
_ENDED = {**_WITH_TOOLS, "add_generation_prompt": False}


def _calling(ids: Sequence[str], content: str = "") -> Message:
    calls = [
        {"id": identity, "type": "function", "function": {"name": name, "arguments": ARGUMENTS}}
        for identity, name in zip(ids, NAMES, strict=False)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _history(ids: Sequence[str], content: str = "", result: Any = "Qz7result") -> list[Message]:
    results = (
        {"role": "tool", "tool_call_id": identity, "name": name, "content": result}
        for identity, name in zip(ids, NAMES, strict=False)
    )
    return [_ASK, _calling(ids, content), *results]


class Prober:
    def __init__(self, render: Render) -> None:
        self._render = render
        self._able = TemplateFeatures()

    def features(self) -> TemplateFeatures:
        """Find out what the template supports, by rendering small conversations."""
        self._learn_form("user", lambda content: [{**_ASK, "content": content}])
        self._learn_form("assistant", lambda content: [_ASK, {**_ANSWER, "content": content}, _ASK])
        self._learn_form("system", lambda content: [{"role": "system", "content": content}, _ASK])
        self._learn_form("developer", lambda text: [{"role": "developer", "content": text}, _ASK])
        late = [_ASK, _ANSWER, {"role": "system", "content": _TEXT}, _ASK]
        self._note(
            later_system=_TEXT in self._text(late),
            repeated_roles=_TEXT in self._text([{**_ASK, "content": _TEXT}, _ASK]),
            tools=NAMES[0] in self._text([_ASK], _WITH_TOOLS),
        )
        self._learn_calls()
        last = _calling(CALL_IDS[:1]) if self._able.arguments else _ANSWER
        chats = {key: [_ASK, {**last, key: _TEXT}] for key in REASONING_KEYS}
        shown = (key for key, chat in chats.items() if _TEXT in self._text(chat, _ENDED))
        self._note(reasoning=next(shown, None))
        return self._able

    def sample_calls(self, features: TemplateFeatures) -> str | None:
        """Render an assistant's turn that makes the calls of `tools/samples.py`."""
        if features.arguments is None:
            return None
        self._able = features
        calls = _calling(CALL_IDS[: 1 + features.several_calls])
        texts = [self._text([_ASK, *turn], _ENDED) for turn in ([calls], [_ANSWER])]
        texts.append(self._text([_ASK], _WITH_TOOLS))
        with_calls, answer, prompt = (text.rpartition(_ASK["content"])[2] for text in texts)
        return cut_out(with_calls, answer, prompt, _ANSWER["content"])

    def _note(self, **found: Any) -> None:
        self._able = replace(self._able, **found)

    def _text(self, messages: Sequence[Message], variables: Mapping[str, Any] = {}) -> str:
        return self._render(self._formed(messages), variables)

    def _formed(self, messages: Sequence[Message]) -> list[Message]:
        features = self._able
        adapted, _ = adapt(messages, None, TemplateFeatures(arguments=features.arguments))
        return with_forms(adapted, features)

    def _learn_form(
        self, role: str, chat: Callable[[str], list[Message]], variables: Mapping[str, Any] = {}
    ) -> None:
        formed = self._formed(chat(_TEXT))
        at = next(n for n, message in enumerate(formed) if _TEXT in str(message["content"]))

        def shows(content: object) -> bool:
            text = self._render(
                [*formed[:at], {**formed[at], "content": content}, *formed[at + 1 :]], variables
            )
            # A template that knows no parts prints them as Python or JSON would.
            return _TEXT in text and not any(f"text{q}: {q}{_TEXT}" in text for q in "'\"")

        as_parts = shows([{"type": "text", "text": _TEXT}])
        forms: tuple[Form, Form] = ("a string", "either") if shows(_TEXT) else ("no", "parts")
        self._note(content={**self._able.content, role: forms[as_parts]})

    def _learn_calls(self) -> None:
        key, value = next(iter(ARGUMENTS.items()))
        one = CALL_IDS[:1]

        def count_calls(messages: Sequence[Message]) -> int:
            return self._text(messages, _WITH_TOOLS).count(str(value))

        for arguments, content in itertools.product(("an object", "a string"), ("", None)):
            self._note(arguments=arguments, beside_calls=content)
            text = self._text(_history(one), _WITH_TOOLS) or self._text(_history(one)[:2], _ENDED)
            is_garbled = f"{{{key!r}: " in text or f'{{\\"{key}' in text
            if str(value) in text and not is_garbled:
                break
        else:
            self._note(arguments=None, beside_calls="")
            return
        self._learn_form("tool", lambda content: _history(one, result=content), _WITH_TOOLS)
        with_text = self._text(_history(one, _TEXT), _WITH_TOOLS)
        self._note(
            text_with_calls=_TEXT in with_text and str(value) in with_text,
            several_calls=count_calls(_history(CALL_IDS)) > count_calls(_history(one)),
            any_call_id=count_calls(_history(["call_0123456789abcdef"]))
            >= count_calls(_history(one)),
        )
