"""Math and Markdown are drawn, nothing is dropped, and nothing becomes active."""

import base64
import io
import json
import re
import time
from html import unescape
from html.parser import HTMLParser

import pytest
from fontTools.ttLib import TTFont
from hypothesis import given, settings
from hypothesis import strategies as st

from tf_train.report.page import math_font
from tf_train.report.page.model_text import answer_html, clipped, has_markup, text_html

HARMLESS_TAGS = re.compile(
    r"m[a-z]+|p|span|br|wbr|ul|ol|li|h5|pre|code|strong|em|hr|blockquote|table|t[rhd]|thead|tbody"
)
HARMLESS_ATTRIBUTES = re.compile(
    "class|value|stretchy|displaystyle|accent(under)?|movablelimits|symmetric|width|(min|max)size|[lr]space|form"
    "|linethickness|scriptlevel|mathvariant"
)


def visible(html):
    return unescape(re.sub("<[^>]*>", "", html)).replace("\xa0", " ")


def active_parts(html):
    found = []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            found.extend([tag] * (not HARMLESS_TAGS.fullmatch(tag) or tag in ("meta", "map", "marquee", "maction")))
            for name, value in attributes:
                if not (HARMLESS_ATTRIBUTES.fullmatch(name) and re.fullmatch(r"[a-z\d. -]*", value)):
                    found.append(name)

    Reader().feed(html)
    return found + re.findall("<!|<script", html)


@pytest.mark.parametrize(
    ("latex", "shown"),
    [
        (r"a + \dotsb + z", "a+⋯+z"),
        (r"\|v\| \le \left\|w\right\|", "‖v‖≤‖w‖"),
        (r"\begin{array}{|c|c|} \hline 1 & 2 \\[4pt] \hline \end{array}", "12"),
        (r"\begin{aligned} a &= b \\ &= c \end{aligned}", "a=b=c"),
        (r"\begin{align} a &= b \end{align}", "a=b"),
        (r"50% + 5\% z", "50%+5%z"),
        (r"\bigl\{ x \bigr\} \not= \mathbb R", "{x}≠\N{DOUBLE-STRUCK CAPITAL R}"),
        (r"\binom{n}{k}^2", "(nk)2"),
        (r"\text{if $x$ costs \$5}", "if x costs $5"),
        (r"x \unheard y", r"x\unheardy"),
    ],
)
def test_formulas_are_drawn(latex, shown):
    html = text_html(rf"\[{latex}\]")
    assert "<math" in html
    assert visible(html) == shown


@pytest.mark.parametrize(
    "text",
    [
        "It costs $5 and $10, or $5-$10.",
        "Pay 5$ now and 6$ later",
        "So $20-$5=$<<20-5=15>>15",
        "2*3*4 and (a+b)*(c+d)*e and __init__ and ___",
        "#### 18",
        "[a](http://localhost/) ![b](c.png) <http://localhost/> &amp; <b>c</b>",
        "[a]: http://localhost/",
        r"$\frac{1}{$ and \[\begin{unheard} a \end{unheard}\] and \(x^\) and \[ cut off",
        r"$\href{javascript:f()}{x}$ $\style{color:red}{x}$ $\class{side}{x}$ $\unicode{x3c}$",
        r"\[\def\a{\a\a}\a\]",
        "| a |\n|---|\n| 1 | surplus |",
        "> " * 50 + "deep",
        "\ue000\ue100 $x$",
    ],
)
def test_what_is_not_math_or_cannot_be_drawn_stays_as_written(text):
    html = text_html(text)
    assert (visible(html), "<math" in html, active_parts(html)) == (text, False, [])


def test_markdown_keeps_its_numbers_and_its_code_and_leaves_equations_whole():
    html = text_html(
        "# Plan\n1. **Do** $x$\n   \\[\n   - a\n   \\]\n7. `$y$`\n\n```\n  $z$\n```\n|a|$|b|$|\n|-|-|\n|1|2|"
    )
    assert re.findall(r'<li value="(\d)">', html) == ["1", "7"]
    assert [html.count(tag) for tag in ("<h5>", "<strong>", "<ul>", "<math", "<th>")] == [1, 1, 0, 3, 2]
    assert re.findall("<code>(.*?)</code>", html, re.DOTALL) == ["$y$", "  $z$\n"]


def test_code_without_a_fence_is_not_markdown():
    assert not has_markup("    # add\n    total = a * b\n    return total")
    assert has_markup("Use **this**:\n```\ndef f():\n    return 1\n```")


def test_an_answer_needs_no_dollar_signs():
    assert "<mfrac>" in answer_html(r"\frac{1}{2}")
    assert visible(answer_html("2^3 is eight")) == "2^3 is eight"


def test_a_gap_does_not_turn_the_rest_into_math():
    html = text_html(clipped(r"\[ a" + " +b" * 100 + r"\] so \[c\]", 30))
    assert html.count("<math") == 1
    assert "characters are left out" in visible(html)


SYNTAX = r"""$ $$ \[ \] \( \) { } [ ] ^ _ & \\ % ** ` ``` | > < ' x 1 \text{ \frac \sqrt \left( \right) \middle \big
\hspace{ \mathop \operatorname{ \color{ \colorbox \verb \tag{ \not \over \begin{array}{c} \end{array}"""
PIECES = [*SYNTAX.split(), '"><img src=x onerror=f()>', "</script>", "<!--", "&#x3c;", "\n", "\n\n", " ", "- ", "1. "]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), st.sampled_from(["{}", r"\[{}\]", "${}$"]))
def test_nothing_becomes_active_and_no_word_is_dropped(text, around):
    for html in (text_html(around.format(text)), answer_html(text)):
        assert active_parts(html) == []
        assert "\\color" in text or visible(html).count("onerror") == text.count("onerror")


@pytest.mark.parametrize(
    "unit",
    ["\\[", "$", "$x", "\\begin{a}", "\\boxed{", "{", "\\sqrt", "x^{", "\\left(", "*a", "[asy]", "&\\\\", "> - "],
)
def test_time_and_size_are_bounded(unit):
    start = time.process_time()
    many = unit * (2900 // len(unit))
    for text in (many * 3, rf"\[{many}x\]", rf"\[\begin{{matrix}}{many}\end{{matrix}}\]"):
        assert len(text_html(text)) < 50 * len(text)
    assert time.process_time() - start < 3


def test_every_formula_in_real_responses_is_drawn(real_data):
    lines = (real_data / "checkpoint_runs/tulu3_8b_rlvr_math.jsonl").read_text().splitlines()
    drawn = (text_html(json.loads(line)["response"]) for line in lines)
    shown = [visible(re.sub("<code>.*?</code>", "", html, flags=re.DOTALL)) for html in drawn]
    # A response that was cut off can end in half a formula.
    assert [text for text in shown if re.search(r"\\|\*\*", text[:-60])] == []


def test_the_font_can_stretch_what_the_page_uses():
    font = TTFont(io.BytesIO(base64.b64decode(math_font.math_font([text_html(r"$\left(\sqrt{h}\right)$")]))))
    glyphs = font.getBestCmap()
    assert {glyphs[ord(each)] for each in "(√"} <= {*font["MATH"].table.MathVariants.VertGlyphCoverage.glyphs}
    assert ord("\N{PLANCK CONSTANT}") in glyphs
    assert math_font.math_font([text_html("**No** formula")]) == ""
