import pytest

from causeway.server.markdown import tree_of


def flat(node):
    """Its tags and its text."""
    if isinstance(node, str):
        return node
    return f"<{node[0]}>" + "".join(map(flat, node[2:]))


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("**a** `<b>`", "<p><strong>a <code><b>"),
        ("- a\n- b", "<ul><li>a<li>b"),
        ("$5 and $6", "<p>$5 and $6"),
        ("2*3*4 = 24, a*b*c, 2**3**2", "<p>2*3*4 = 24, a*b*c, 2**3**2"),
        ("*a* **2**", "<p><em>a <strong>2"),
        ("$HOME/$USER or ${A}:${B}", "<p>$HOME/$USER or ${A}:${B}"),
        (r"\boxed{25%}", "<p><math><mrow><menclose><mrow><mn>25<mi>%"),
        ("So $$a\n- b$$", "<p>So <math><mrow><mi>a<mo>−<mi>b"),
        ("```\n$$\n$$\n```", "<pre>$$\n$$"),
        ("$x_1$", "<p><math><mrow><msub><mi>x<mn>1"),
        (r"\[\frac12\]", "<p><math><mrow><mfrac><mn>1<mn>2"),
        (r"\(\def\a{\a\a}\a\)", r"<p><code>\def\a{\a\a}\a"),
        ("<script>a</script>", "<p><script>a</script>"),
        ("[a](javascript:b) ![c](https://d.example/e)", "<p>[a](javascript:b) <a>c"),
        ("[a](/v1/models)", "<p>a"),
    ],
)
def test_what_a_text_becomes(text, shown):
    assert "".join(map(flat, tree_of(text))) == shown


def test_a_formula_brings_no_link_or_style():
    found = str(tree_of(r"$\href{javascript:a}{b} \style{position:fixed}{c}$"))
    assert "'math'" in found
    assert "'href'" not in found
    assert "'style'" not in found
