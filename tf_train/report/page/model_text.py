"""A question or a response as HTML, with its Markdown and math drawn and nothing in it active.

Formulas are taken out before Markdown is parsed. A plugin would see them too late: a line of an equation that starts
with "-" or holds "|" would already be a list or a table.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from html import escape

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tf_train.report.page.formulas import formula_html

_GAP = re.compile(r"\n\n(\[… [\d,]+ characters are left out …\])\n\n")
_MARKUP = re.compile(r"[$\\*`]|^ *([#>|+-]|\d+[.)] )", re.MULTILINE)
_FENCED = r"```.*?(?:```|\Z)"
_BARE_CODE = re.compile(r"^(def \w+\(|class \w+.*:$|import [\w.]+( as \w+)?$|from \S+ import |[ \t]+return\b)", re.M)
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+\}"
_SPECIAL = re.compile(
    "|".join(
        [
            rf"(?P<code>{_FENCED}|`[^`\n]++`)",
            r"(?P<diagram>\[asy\](?:(?!\[/?asy\]).)*+\[/asy\])",
            r"\$\$(?P<display>(?:[^$\\\n]|\\.|\n(?!\n))++)\$\$",
            r"\\\[(?P<display_2>(?:[^\\]|\\[^\[\]])++)\\\]",
            r"(?P<display_3>\\begin\{(?P<name>\w+\*?)\}.{1,3000}?\\end\{(?P=name)\})",
            r"\\\((?P<inline>(?:[^\\]|\\[^()])++)\\\)",
            r"\$(?P<dollars>(?:\\text\{[^{}\n]*+\}|[^$\\\n`]|\\.|\n(?=[\\&]))++)\$(?!\d|<<)",
            rf"(?P<inline_2>\\boxed{_BRACES})",
            r"\\(?P<escaped>[$%*_])",
            # Not Markdown: blanks and subscripts, products and powers, and the mark before GSM8K's answer.
            r"(?P<literal>\\\\|_++|(?<=[a-zA-Z0-9)])\*++(?=[a-zA-Z0-9(])|^####(?= *[-$]?[\d,.]+ *$))",
        ]
    ),
    re.DOTALL | re.MULTILINE,
)
_SLOT = re.compile("\ue000([\ue100-\uf8ff])")  # private characters, which stand for what was taken out
_FIRST_SLOT, _MOST_SLOTS = 0xE100, 6000
_TAGS = {"p", "ul", "ol", "li", "blockquote", "strong", "em", "hr", "table", "thead", "tbody", "tr", "th", "td"}

_formula = lru_cache(maxsize=4096)(formula_html)


def clipped(text: str, most: int) -> str:
    """Without its middle, if it is too long."""
    if len(text) <= most:
        return text
    start, end = text[: most // 3], text[-(most - most // 3) :]
    return f"{start}\n\n[… {len(text) - most:,} characters are left out …]\n\n{end}"


def has_markup(text: str) -> bool:
    """Code without a fence has none: Markdown would take its indents, and make headings of its comments."""
    return bool(_MARKUP.search(text)) and not _BARE_CODE.search(re.sub(_FENCED, "", text, flags=re.DOTALL))


def is_bare_formula(answer: str) -> bool:
    """Answers and references are often LaTeX with nothing around it."""
    is_prose_or_code = re.search(r"(?<![\\a-z])[a-z]{2,} [a-z]{2,}|[`\"]", re.sub(r"\{[^{}]*\}", "", answer))
    has_delimiters = re.search(r"(?<!\\)(\$|\\[(\[])", answer)
    return bool(re.search(r"[\\^]", answer)) and not (is_prose_or_code or has_delimiters)


def drawing(kind: str, text: str) -> str | None:
    """None where it reads best as it is written."""
    is_answer = kind in ("reference", "written_answer")
    if is_answer and (has_markup(text) or is_bare_formula(text)):
        return answer_html(text)
    return text_html(text) if has_markup(text) else None


def answer_html(answer: str) -> str:
    if is_bare_formula(answer):
        return _formula(answer, False) or escape(answer)
    return text_html(answer, markdown=False)


def text_html(text: str, markdown: bool = True) -> str:
    if re.search("[\ue000-\uf8ff]", text):
        return _as_written(text)
    # Each side of a gap alone, since the gap may have cut a formula or a block of code in two.
    return "".join(
        f'<p class="legend">{escape(part)}</p>' if n % 2 else _part_html(part, markdown)
        for n, part in enumerate(_GAP.split(text))
    )


def _as_written(text: str) -> str:
    return f'<span class="as-written">{escape(text)}</span>'


def _part_html(text: str, markdown: bool) -> str:
    rest, slots = _take_out(text)
    tokens = _parser().parse(rest) if markdown else []
    # Markdown drops a table's surplus cells, and whatever is nested too deep.
    is_whole = not _content(rest) - _content("".join(token.content + token.info for token in tokens))
    html = "".join(_token_html(token, slots) for token in tokens) if markdown and is_whole else _as_written(rest)
    html = _SLOT.sub(lambda found: slots[ord(found[1]) - _FIRST_SLOT][1], html)
    return re.sub(r'<br>(?=<span class="equation)|(?<=</math></span>)<br>|(?<=</math></span></span>)<br>', "", html)


def _content(text: str) -> Counter[str]:
    return Counter(re.sub(r"[\s#>*+|:.)`~\\\0-]", "", text))


def _take_out(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text with a slot for each formula and each literal, and for each slot its source and its HTML."""
    rest, done = "", 0
    slots: list[tuple[str, str]] = []
    while len(slots) < _MOST_SLOTS and (found := _SPECIAL.search(text, done)):
        kind = (found.lastgroup or "").split("_")[0]
        body = found[found.lastgroup or 0]
        if kind == "code" or (kind == "dollars" and _is_money(body)):
            # The second dollar sign may yet open a formula.
            end = found.end() if kind == "code" else found.start() + 1
            rest, done = rest + text[done:end], end
            continue
        if kind in ("escaped", "literal"):
            html = escape(body)
        elif kind == "diagram":
            html = f'<code class="as-written">{escape(body)}</code>'
        else:
            html = _formula(body, kind == "display") or _as_written(found[0])
        rest, done = f"{rest}{text[done : found.start()]}\ue000{chr(_FIRST_SLOT + len(slots))}", found.end()
        slots.append((found[0], html))
    return rest + text[done:], slots


def _is_money(body: str) -> bool:
    """What stands between the two signs in "$5 and $ 6", or in "5$ for one and 6$"."""
    if re.search(r"\\[a-zA-Z]|\^|_\{", body):
        return False
    is_padded = body[0].isspace() or body[-1].isspace()
    is_equation = body[0] == body[-1] == " " and re.fullmatch(r" [a-zA-Z](\W.*)? ?", body)
    has_words = re.search(r"[a-z]{2,} [a-z]{2,}|^[\d,.]+ [a-z]{3}|\*\*|^[,.;)]", body)
    return bool((is_padded and not is_equation) or has_words or re.fullmatch(r"[\d,.]+[-+*/=(,]", body))


@cache
def _parser() -> MarkdownIt:
    """With no rule for HTML, links, images or entities, they stay as they were written."""
    rules = ["heading", "list", "blockquote", "fence", "hr", "table", "emphasis", "backticks", "newline"]
    return MarkdownIt("zero").enable(rules)


def _token_html(token: Token, slots: Sequence[tuple[str, str]]) -> str:
    if token.children is not None:
        return "".join(_token_html(child, slots) for child in token.children)
    if token.tag == "code":
        language = f'<span class="legend">{escape(token.info)}</span>\n' if token.info.strip() else ""
        source = _SLOT.sub(lambda found: slots[ord(found[1]) - _FIRST_SLOT][0], token.content)
        code = f"<code>{escape(source)}</code>"
        return f"<pre>{language}{code}</pre>" if token.block else code
    if token.tag == "br":
        return "<br>"
    if token.type == "list_item_open" and token.info:
        return f'<li value="{int(token.info)}">'  # Markdown would number them anew
    tag = "h5" if token.type.startswith("heading") else token.tag
    if token.hidden or not (tag in _TAGS or tag == "h5"):
        return escape(token.content)
    return f"</{tag}>" if token.nesting < 0 else f"<{tag}>"
