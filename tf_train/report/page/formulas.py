"""LaTeX as the MathML that Chromium and Firefox both draw.

latex2mathml parses it. Its output is never trusted: it is written out again from lists of tags and attributes.
"""

import re
import unicodedata
from collections import Counter
from html import escape
from itertools import pairwise
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element
from latex2mathml.symbols_parser import convert_symbol

_LONGEST, _DEEPEST, _MOST_CELLS = 3000, 40, 1000
_PIECE = 8  # characters, after which a line may break at the next operator

# Links and styles, and macros and the like, whose expansion has no bound.
_REFUSED = re.compile(
    r"\\(href|url|style|class|unicode|def|(re)?newcommand|newenvironment|DeclareMathOperator|sideset|genfrac|rule)"
    r"(?![a-zA-Z])|\\text[a-z]*\s*\{[^{}]*\{|[\ue000-\uf8ff]"
)
_ENVIRONMENTS = {
    **dict.fromkeys(["align", "aligned", "alignat", "alignedat", "flalign", "split"], "align*"),
    **dict.fromkeys(["equation", "displaymath", "gather", "gathered", "multline", "eqnarray"], "displaylines"),
    **{name: name for name in ["array", "cases", "smallmatrix", "matrix", *(f"{kind}matrix" for kind in "pbBvV")]},
    "dcases": "cases",
    "tabular": "array",
}
# latex2mathml misplaces a table's rules, so they pass through it as marked text.
_RULE = "\ue000"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in {
        r"(?<!\\)%": r"\\%",  # a model means per cent, and a comment would hide the rest of the line
        r"\\\\\s*\[\s*-?[\d.]+\s*[a-z]{2}\s*\]": r"\\\\ ",
        r"\\(hline|hdashline|toprule|midrule|bottomrule|cline\{[\d-]*\})": rf"\\text{{{_RULE}-}}",
        r"(\\begin\{align(?:ed)?at\*?\})\{\d+\}": r"\1",
        r"(?<=\d)(,\\!|\{,\}|,)(?=\d{3}(?!\d))(?![^{}]*\})": r"\\text{,}",  # no space or break in 1,000
        r"\\not\s*=": r"\\neq ",
        r"\\not\s*\|": r"\\nmid ",
        r"\\text(?=\{[^{}$]*(?<!\\)\$)": r"\\hbox",  # which knows of math inside text
        r"\\(?:text)?color\{[^{}]*\}|\\(nonumber|notag|allowbreak)\b": " ",
    }.items()
]
_NOT_CONTENT = re.compile(r"\\begin\{array\}\{[lcr]*\}|\\(begin|end|hspace)\{[^{}]*\}|\\[a-zA-Z]+|\\\\|\ue000[^}]*")

_LEAVES = {"mi", "mn", "mo", "mtext"}
_ARITY = dict.fromkeys(["msub", "msup", "munder", "mover", "mfrac", "mroot"], 2) | {"msubsup": 3, "munderover": 3}
_TAGS = {*_LEAVES, *_ARITY, "mrow", "mspace", "msqrt", "mstyle", "mphantom", "mtable", "mtr", "mtd"}
_CLASSES = "boxed|struck|overlaid|arrow|(over|under)lined|bold|left|right|tight|spacer|rule-(above|left|right)"
_LENGTH = r"(\d(\.\d{1,4})?(em|ex)|\d\d?(pt|mm)|[0-2](\.\d)?cm|0)"
_ATTRIBUTES = {
    name: re.compile(values)
    for names, values in {
        "stretchy displaystyle accent accentunder movablelimits symmetric": "true|false",
        "width minsize maxsize lspace rspace linethickness": _LENGTH,
        "form": "prefix|infix|postfix",
        "scriptlevel": "[012]",
        "mathvariant": "normal",
        "class": f"(({_CLASSES}) ?)+",
    }.items()
    for name in names.split()
}
_OPENING, _CLOSING, _BARS = "([{⟨⌊⌈", ")]}⟩⌋⌉", "|‖"
_SIGNS = "+\N{MINUS SIGN}±∓"
_RELATIONS = "=≠<>≤≥⩽⩾≈≡→⇒⟹⇔⟺"
_BREAKS = f"{_RELATIONS}{_SIGNS}\N{MULTIPLICATION SIGN}⋅·,;"
_SPACE = "\N{NO-BREAK SPACE}"
# Forms that sit close above a letter.
_ACCENTS = {"^": "\u02c6", "~": "\u02dc"}


class _NotDrawable(Exception):
    pass


def formula_html(latex: str, display: bool) -> str | None:
    """Several pieces, between which a line can break. None if it cannot be drawn whole."""
    if len(latex) > _LONGEST or _REFUSED.search(latex):
        return None
    try:
        latex = _rewritten(latex)
        root = convert_to_element(latex, display="block" if display else "inline")[0]
        _repair(root, depth=0)
        if _letters(_NOT_CONTENT.sub("", latex)) - _letters(_text(root)):
            raise _NotDrawable
        return _display(root) if display else _pieces(list(root), display=False)
    except Exception:  # on bad LaTeX, latex2mathml raises anything from StopIteration to RecursionError
        return None


def _rewritten(latex: str) -> str:
    for pattern, replacement in _REWRITES:
        latex = pattern.sub(replacement, latex)
    latex = re.sub(r"\\(begin|end)\s*\{(\w+)\*?\}", lambda found: f"\\{found[1]}{{{_ENVIRONMENTS[found[2]]}}}", latex)
    return re.sub(r"\\begin\{array\}\s*\{((?:[^{}]|\{[^{}]*\})*)\}", _array_start, latex)


def _array_start(found: re.Match[str]) -> str:
    columns = re.sub(r"@\{[^{}]*\}|\s", "", re.sub(r"p\{[^{}]*\}", "l", found[1]))
    if not re.fullmatch(r"[lcr|]+", columns):
        raise _NotDrawable
    return rf"\begin{{array}}{{{columns.replace('|', '')}}}\text{{{_RULE}{columns}}}"


def _text(node: Element) -> str:
    return "".join(node.itertext())


def _letters(text: str) -> Counter[str]:
    return Counter(re.findall("[a-zA-Z0-9]", unicodedata.normalize("NFKC", text)))


def _add_class(node: Element, name: str) -> None:
    node.set("class", f"{node.get('class', '')} {name}".strip())


def _row(children: list[Element]) -> Element:
    row = Element("mrow")
    row.extend(children)
    return row


def _repair(node: Element, depth: int) -> None:
    """Chromium knows only MathML Core, which lacks much of what latex2mathml writes."""
    if depth > _DEEPEST:
        raise _NotDrawable
    if node.tag == "mtable":
        _repair_table(node)
    for child in node:
        _repair(child, depth + 1)
    if node.tag == "menclose":
        node.tag, node.attrib = "mrow", {"class": "boxed" if node.get("notation") == "box" else "struck"}
    elif node.tag == "mpadded":
        node.tag, node.attrib = "mrow", {"class": "overlaid"} if _text(node) == "\N{BIG SOLIDUS}" else {}
    elif node.tag in _LEAVES and len(node):
        node.tag = "mrow"
    elif node.tag in _LEAVES:
        _repair_leaf(node)
    _group_brackets(node)
    if node.tag in _ARITY:
        _repair_scripts(node)
    for before, child in pairwise(node):
        if child.text in tuple(_SIGNS) and before.tag == "mo" and before.text not in tuple(f"{_CLOSING}{_BARS}!⋯…"):
            child.set("form", "prefix")


def _repair_leaf(node: Element) -> None:
    text = re.sub(r"&#x([0-9A-Fa-f]{2,5});", lambda found: chr(int(found[1], 16)), node.text or "")
    if node.tag == "mtext":
        text = re.sub(r"\\([%$&#_\xa0])", r"\1", text)
    elif symbol := text.startswith("\\") and convert_symbol(text):
        text = chr(int(symbol, 16))
    if "&#x" in text or re.search(r"[\0-\x08\ud800-\uf8ff]", text):
        raise _NotDrawable
    variant = node.get("mathvariant", "normal")
    if variant == "bold" and node.tag == "mtext":
        _add_class(node, "bold")
    elif variant != "normal" and node.tag != "mtext":
        text = "".join(styled(character, variant) for character in text)
    if len(text) > 1 and text.isascii() and text.isalpha() and node.tag in ("mi", "mo"):
        node.tag = "mo"
        node.attrib |= {"lspace": "0.15em", "rspace": "0.15em"}
    elif node.tag == "mi" and len(text) == 1 and (text in f":;{_OPENING}{_CLOSING}{_BARS}{_BREAKS}"):
        node.tag = "mo"
        node.set("stretchy", "false")
    elif node.tag == "mi" and re.fullmatch("[Α-Ω]", text):  # noqa: RUF001
        node.set("mathvariant", "normal")
    if node.tag == "mo" and text and text in f"{_OPENING}{_CLOSING}{_BARS}/.∞∠△⋯…":
        node.attrib |= {"lspace": "0", "rspace": "0"}
    if node.tag == "mo" and "minsize" in node.attrib:
        node.attrib |= {"stretchy": "true", "symmetric": "true"}
    node.text = text


def styled(character: str, style: str) -> str:
    """Unicode's own bold, italic, script or double-struck form of a letter or digit, where it has one."""
    name = re.sub("LATIN |GREEK |LETTER |LUNATE ", "", unicodedata.name(character, ""))
    style = style.replace("-italic", " italic").upper()
    older = {"ITALIC SMALL H": "PLANCK CONSTANT"}.get(f"{style} {name}", f"{style} {name}")
    for candidate in (f"MATHEMATICAL {style} {name}", older.replace("FRAKTUR", "BLACK-LETTER")):
        try:
            return unicodedata.lookup(candidate)
        except KeyError:
            continue
    return character


def _group_brackets(node: Element) -> None:
    """A bracket grows to the height of its row, so a matrix or a binomial needs a row of its own."""
    children: list[Element] = []
    for child in node:
        children.append(child)
        if len(children) < 3:
            continue
        left, inner, right = children[-3:]
        is_matrix = inner.tag == "mtable" and not any("stretchy" in each.attrib for each in (left, right))
        is_binomial = inner.tag == "mfrac" and "minsize" in left.attrib and "minsize" in right.attrib
        is_pair = left.text in tuple(_OPENING + _BARS) and right.text in tuple(_CLOSING + _BARS)
        if is_pair and (is_matrix or is_binomial):
            left.attrib = {"stretchy": "true", "form": "prefix"}
            right.attrib = {"stretchy": "true", "form": "postfix"}
            children[-3:] = [_row([left, inner, right])]
    for child in children:
        if child.tag == "mo" and child.text in tuple(f"{_OPENING}{_CLOSING}{_BARS}/↑↓"):
            child.attrib.setdefault("stretchy", "false")
    node[:] = children


def _repair_scripts(node: Element) -> None:
    if len(node) != _ARITY[node.tag]:
        raise _NotDrawable
    base, mark = node[0], node[1]
    if node.tag == "msup" and re.fullmatch("[\u2032-\u2034]", mark.text or ""):
        node.tag = "mrow"  # the font's primes are already raised
        mark.tag, mark.attrib = "mi", {}
    elif node.tag == "msub" and base.text in ("lim", "max", "min", "sup", "inf"):
        node.tag = "munder"
        base.set("movablelimits", "true")
    elif (
        node.tag in ("mover", "munder")
        and mark.tag == "mo"
        and not (base.tag == "mo" and base.text in tuple(_RELATIONS))
    ):
        node.set("accent" if node.tag == "mover" else "accentunder", "true")
        if mark.text == "―":
            node.tag, node.attrib = "mrow", {"class": "overlined" if node.tag == "mover" else "underlined"}
            node.remove(mark)
        elif node.tag == "mover":
            mark.text = _ACCENTS.get(mark.text or "", mark.text)
            _add_class(mark, "arrow" if mark.text in tuple("←→↔") else "")


def _repair_table(table: Element) -> None:
    width = max(map(len, table), default=0)
    if width * len(table) > _MOST_CELLS:
        raise _NotDrawable
    columns = ""
    for row in table:
        marks = [child for child in row[0] if (child.text or "").startswith(_RULE)]
        row[0][:] = [child for child in row[0] if child not in marks]
        rules = [(mark.text or "")[1:] for mark in marks]
        columns = next((rule for rule in rules if rule != "-"), columns)
        is_empty = not any(map(len, row))
        row.extend([Element("mtd") for _ in range(width - len(row))])
        edges = re.findall(r"(\|*)[lcr](\|*)", columns) + [("", "")] * width
        for cell, (left, right) in zip(row, edges, strict=False):
            classes = {
                "left": cell.get("columnalign") == "left",
                "right": cell.get("columnalign") == "right",
                "tight": table.get("rowspacing") == "3pt",
                "rule-above": "-" in rules,
                "rule-left": left,
                "rule-right": right,
                "spacer": is_empty,
            }
            cell.attrib = {"class": " ".join(name for name, applies in classes.items() if applies)}


def _display(root: Element) -> str:
    """Aligned equations become a grid, so that each side can wrap."""
    tables = [child for child in root if child.tag == "mtable"]
    cells = [cell for table in tables for row in table for cell in row]
    is_aligned = cells and all(cell.get("class") in ("right tight", "left tight") for cell in cells)
    if len(root) == 1 and is_aligned and len(tables[0][0]) == 2:
        sides = "".join(f"<span>{_pieces(list(cell), display=True)}</span>" for cell in cells)
        return f'<span class="equation aligned">{sides}</span>'
    return f'<span class="equation">{_pieces(list(root), display=True)}</span>'


def _pieces(children: list[Element], display: bool) -> str:
    """Browsers never break a line inside a math element."""
    start = '<math displaystyle="true">' if display else "<math>"
    html, piece, length, depth, follows_operand = "", "", 0, 0, False
    for child in (part for each in children for part in _parts(each)):
        text = child.text or ""
        depth += (text in tuple(_OPENING)) - (text in tuple(_CLOSING))
        is_operator = child.tag == "mo" and text in tuple(_BREAKS) and child.get("form") != "prefix"
        if is_operator and follows_operand:
            child.set("form", "infix")
        piece, length = piece + _markup(child), length + len(_text(child))
        follows_operand = text not in tuple(_OPENING) and child.get("form") != "prefix"
        is_new_line = child.get("linebreak") == "newline"
        can_break = is_operator or child.tag == "mspace" or text.endswith(_SPACE)
        shortest = 2 * _PIECE if depth > 0 else _PIECE // 2 if text in tuple(_RELATIONS) else _PIECE
        if is_new_line or (can_break and length >= shortest):
            html += f"{start}{piece}</math>{'<br>' if is_new_line else '<wbr>'}"
            piece, length = "", 0
    return html + (f"{start}{piece}</math>" if piece else "")


def _parts(node: Element) -> list[Element]:
    """Text can break between its words, and a long sum inside its brackets."""
    if node.tag == "mrow" and not node.attrib and len(_text(node)) > 3 * _PIECE and node.find(".//mtable") is None:
        return [part for child in node for part in _parts(child)]
    if node.tag != "mtext":
        return [node]
    words = []
    for word in re.findall(f"[^{_SPACE}]*{_SPACE}+|[^{_SPACE}]+", node.text or ""):
        words.append(Element("mtext", node.attrib))
        words[-1].text = word
    return words


def _markup(node: Element) -> str:
    if node.tag not in _TAGS:
        raise _NotDrawable
    if node.tag == "mspace" and "linebreak" in node.attrib:
        return '<mspace width="1em"></mspace>'
    allowed = (
        each for each in node.attrib.items() if each[0] in _ATTRIBUTES and _ATTRIBUTES[each[0]].fullmatch(each[1])
    )
    attributes = "".join(f' {name}="{value}"' for name, value in allowed)
    inside = escape(node.text or "", quote=False) + "".join(map(_markup, node))
    return f"<{node.tag}{attributes}>{inside}</{node.tag}>"
