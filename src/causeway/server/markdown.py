"""Markdown and formulas, as a tree for the playground to build: [tag, attributes, *children].

Only the tags and attributes named here reach the page, so a model's text stays text.
"""

import functools
import html
import re
from typing import Any
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.tree import SyntaxTreeNode

Node = str | list[Any]

LONGEST = 100_000  # characters
_LATEX = r".{1,2000}?"
_FORMULA = re.compile(
    rf"\$\$(?P<block>{_LATEX})\$\$|\\\[(?P<block_>{_LATEX})\\\]|\\\((?P<inline>{_LATEX})\\\)"
    r"|\$(?P<inline_>(?!\s)[^$\n]{1,500}(?<!\s))\$(?![A-Za-z0-9{_])"  # not $5-$6 or $A/$B
    r"|(?P<inline__>\\boxed\{(?:[^{}]|\{[^{}]*\}){1,500}\})",
    re.S,
)
# Code, which is left alone, or else a display formula, whose lines are no blocks of Markdown.
_DISPLAY = re.compile(
    r"```.*?(?:```|\Z)|`[^`\n]*`"
    r"|(\$\$(?:(?!\n\n)[^`]){1,2000}?\$\$|\\\[(?:(?!\n\n)[^`]){1,2000}?\\\])",
    re.S,
)
_TIMES = re.compile(r"(?<=[A-Za-z0-9)])\*(?=[A-Za-z0-9(])|(?<=[0-9)])\*\*(?=[0-9(])")
_MACRO = re.compile(r"\\(def|let|(re)?new|Declare)")  # they could expand without end
_HTML_TAG = re.compile("p|h[1-6]|[ou]l|li|blockquote|em|strong|s|hr|table|t[rhd]|thead|tbody")
_MATHML_TAG = re.compile(
    "math|m([ion]|text|space|row|frac|sqrt|root|style|padded|phantom|enclose|sub|sup|subsup"
    "|under|over|underover|table|tr|td)"
)
_MATHML_ATTRIBUTES = {
    *("display", "mathvariant", "stretchy", "fence", "form", "accent", "linethickness"),
    *("displaystyle", "columnalign"),
}


def _formula_rule(state: StateInline, silent: bool) -> bool:
    if not (found := _FORMULA.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        token = state.push("formula", "", 0)
        token.content = found[str(found.lastgroup)]
        token.info = str(found.lastgroup).rstrip("_")
    state.pos = found.end()
    return True


def _times_rule(state: StateInline, silent: bool) -> bool:
    """A star between two operands multiplies them, and stresses nothing."""
    if found := _TIMES.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else found[0]
        state.pos = found.end()
    return bool(found)


@functools.cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    parser.inline.ruler.before("escape", "formula", _formula_rule)
    parser.inline.ruler.before("emphasis", "times", _times_rule)
    return parser


def _mathml(element: Element) -> Node:
    tag = element.tag if _MATHML_TAG.fullmatch(element.tag) else "mrow"
    attributes = {key: value for key, value in element.items() if key in _MATHML_ATTRIBUTES}
    return [tag, attributes, html.unescape(element.text or ""), *map(_mathml, element)]


@functools.lru_cache(maxsize=1024)  # a reply is parsed again and again as it grows
def _formula(latex: str, display: str) -> Node:
    try:
        if not _MACRO.search(latex):
            with_percents = re.sub(r"(?<!\\)%", r"\\%", latex)  # no model means a comment
            return _mathml(convert_to_element(with_percents, display=display))
    except Exception:  # it raises nothing narrower
        pass
    return ["code", {}, latex]


def _nodes(node: SyntaxTreeNode) -> list[Node]:
    children = [one for child in node.children for one in _nodes(child)]
    match node.type:
        case "text" | "text_special":
            return [node.content]
        case "softbreak" | "hardbreak":
            return [["br", {}]]
        case "code_inline":
            return [["code", {}, node.content]]
        case "fence" | "code_block":
            return [["pre", {"language": node.info.strip()}, node.content.removesuffix("\n")]]
        case "formula":
            return [_formula(node.content, node.info)]
        case "link" | "image":  # an image is never loaded
            target = str(node.attrs.get("href") or node.attrs.get("src"))
            link = {"href": target, "target": "_blank", "rel": "noreferrer"}
            is_web = target.startswith(("http://", "https://"))
            return [["a", link, *(children or [target])]] if is_web else children
    if node.is_root or node.hidden or not _HTML_TAG.fullmatch(node.tag):
        return children
    return [[node.tag, {"start": node.attrs["start"]} if "start" in node.attrs else {}, *children]]


def tree_of(text: str) -> list[Node]:
    joined = _DISPLAY.sub(lambda found: found[1].replace("\n", " ") if found[1] else found[0], text)
    try:
        return _nodes(SyntaxTreeNode(_parser().parse(joined)))
    except RecursionError:
        return [["p", {"class": "plain"}, text]]
