"""Measuring the longest run of optional parts, however it is written."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from causeway.text.optional_runs import longest_optional_run


@pytest.mark.parametrize(
    ("pattern", "run"),
    [
        ("abc", 0),
        ("a?b*(c|)", 3),
        ("a?b?cd?", 2),
        ("a??b*?c+?", 2),
        ("a{0,2}b{0}c{1,2}?d{10}", 2),
        ("a?(b?c?d)e?", 3),
        ("(ab?|cd?e?)f?", 3),
        ("(?:a?)(?i)(?P<n>b?)()c?", 3),
        (r"\p{L}?\pL?\x41?\u0041?\x{41}?\/?", 6),
        (r"[]?*]?[^]a]?[[:alpha:]x]?[a[b[c]]d]?]?", 5),
        (r"\?\*[?*]\(a?", 1),
        ("(?x)a? b? c ?", 3),
        ("a? b?", 1),
        ("a?~b?&c?", 1),
    ],
)
def test_in_a_regex(pattern, run):
    assert longest_optional_run(f"start: /{pattern}/") == run


@pytest.mark.parametrize(
    ("lark", "run"),
    [
        ('start: "a"? ["b"] "c"* "d"~0..2 "e"{0,2} "f"+ "g"?', 5),
        ('start: "a?b?" "/" "c"? // "d"? "e"?', 1),
        ('start: "a"\n  | "b"? "c"?\nother: "d"?', 2),
        ("start: /a? b?/x", 2),
        ('start: B\nB: A A "" A\nA: /a?b?/', 6),
        ('start: b b b\nb: "a"? "b"?', 3),
        ('start: "(" start ")" | text\ntext[stop="]", lazy]: /a?b?/', 2),
        ('start: %json {"pattern": "^\\\\d?\\u0061?$"} "b"?', 2),
        ('start: A\nA: ~/a/ ~("b") (/c?/ & /.?/) %regex {"substring_chars": "de"}', 4),
        ('start: a a a\nb: "x"?\na: b', 3),
        ('start: a a\na: "(" a ")" |', 2),
    ],
)
def test_in_lark(lark, run):
    assert longest_optional_run(lark) == run


regexes = st.recursive(
    st.sampled_from(["a", "[ab]", r"\d", "()"]),
    lambda inner: st.one_of(
        st.builds("{}{}".format, inner, inner),
        st.builds("({}|{})".format, inner, inner),
        st.builds("({}){}".format, inner, st.sampled_from(["?", "*", "+", "{0,2}", "{2}", "+?"])),
    ),
    max_leaves=8,
)


@given(regexes)
def test_a_part_joins_two_runs_only_if_it_matches_nothing(pattern):
    run = "x?" * 100
    joined = longest_optional_run(f"start: /{run}{pattern}{run}/") >= 200
    assert joined == bool(re.fullmatch(pattern, ""))


@given(st.lists(st.sampled_from([*'()[]{}|?*\\/"~:#\n A0', "%json", "a:"])).map("".join))
def test_bad_syntax_is_left_to_the_compiler(text):
    assert longest_optional_run(text) >= 0
