"""Answers that are a letter or words. As mathematics, "cat" would be a product that equals "act"."""

import re
import string

from tf_train.grading.rules.extraction import unwrapped, without_text_commands

LETTER = re.compile(r"\(?([A-Z])\)?")
WORDS = re.compile(r"[^\W\d_]{2,}(?:[ ,.'\u2019-]+[^\W\d_]+)*\.?")

_STATEMENT = re.compile(r"(?:answer|option|choice)(?: is|:)[\s:]*", re.IGNORECASE)
# "A" and "I" are words too, so a letter counts only if no ordinary word follows it.
_LEADING_LETTER = re.compile(
    r"(?:[^\w-]|_|- )*(?:(?i:option|choice) )?([A-Z])\b(?!['\u2019])(?! (?!because|since|as\b|is\b)[a-z])"
    r"(?![\^_/+*\\=#]|-\S|\)?\s*(?:,|and|or|&)\s*\(?[A-Z]\b(?! [a-z]))"  # a formula, or a second option
)
_OPTION_LINE = re.compile(r"^\W*([A-Z])[.):]", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[\w)]{2}[.!?])\s|\n")
_SURE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z][a-z ])|\n")  # "Mar. 5" goes on
_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")
_POLES = ({"yes", "no"}, {"true", "false"})
_LEAD_IN = re.compile(
    r"an?|the|is|it|[a-z]+['\u2019]s|in|on|at|to|by|from|so|thus|hence|therefore|yes|well|just|answer|maybe|perhaps"
    r"|(?:definite|certain|clear|sure|probab|like|obvious)ly"
)
_NEGATION = re.compile(r"not|or|never|\w+n['\u2019]t")


def could_be_a_product(reference: str, marked: str | None) -> bool:
    """A reference such as "mn" or "xyz". Hardly any answer is a word of two letters, or a run of the alphabet."""
    if marked and unwrapped(marked).isalpha():  # AL and LA are two labels
        return False
    letters = reference.strip("$ ").lower()
    return bool(marked) and (len(letters) == 2 or letters in string.ascii_lowercase) and letters not in ("no", "up")


def chosen_letter(response: str, marked: str | None) -> str | None:
    *before, after = _STATEMENT.split(without_text_commands(marked or response))
    if before or marked:
        stated = _LEADING_LETTER.match(after)
        return stated[1] if stated else None
    if len(set(_OPTION_LINE.findall(after))) > 1:
        return None  # it lists the options
    lines = after.strip().splitlines() or [""]
    found = _LEADING_LETTER.match(lines[0]) or _LEADING_LETTER.match(lines[-1])
    return found[1] if found else None


def stated_letter(response: str) -> str | None:
    return chosen_letter(response, None) if _STATEMENT.search(response) else None


def grade_words(response: str, marked: str | None, reference: str) -> tuple[str | None, bool]:
    """The stated answer, and whether it is the reference."""
    expected = _words(reference)
    if marked:
        return marked, unwrapped(marked).casefold().strip(" .").split() == unwrapped(reference).casefold().split()
    candidates = telling_sentences(response)
    if poles := next((each for each in _POLES if len(expected) == 1 and expected[0] in each), None):
        pole = next(filter(None, (_first_pole(_words(each), poles) for each in candidates)), None)
        return pole, pole == expected[0]
    for sentence in candidates:
        if _opens_or_closes_with(_words(sentence), expected) and not _is_another_label(sentence, expected):
            return reference, True
    return candidates[-1].strip() or None, False


def telling_sentences(response: str) -> list[str]:
    """The one after "answer is", or else the first and the last."""
    *before, after = _STATEMENT.split(response.strip())
    sentences = _sentences(after)
    return sentences[:1] if before else [sentences[0], sentences[-1]]


def stated_passage(response: str) -> str:
    """The line after "answer is", up to the end of its sentence, or else the whole response."""
    *before, after = _STATEMENT.split(response.strip())
    return _SURE_END.split(after, maxsplit=1)[0] if before else after


def last_sentence(text: str) -> str:
    return _sentences(text)[-1].strip()


def _sentences(text: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(text) if each.strip()] or [""]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())


def _negated(neighbours: list[str]) -> bool:
    return any(map(_NEGATION.fullmatch, neighbours))


def _first_pole(words: list[str], poles: set[str]) -> str | None:
    """It opens or closes the sentence. "There is no doubt" says neither yes nor no."""
    for pole in sorted(poles, key=lambda each: words[:1] != [each]):
        if words[:1] == [pole] and words[1:2] != ["or"]:
            return pole
        if words[-1:] == [pole] and not _negated(words[-2:-1]):
            return pole
    return None


def _is_another_label(sentence: str, expected: list[str]) -> bool:
    """As "West Virginia" or "very positive", or a list of the labels to choose from."""
    words = _words(sentence)
    if words == expected or ":" in sentence or any(_LEAD_IN.fullmatch(word) for word in words if word not in expected):
        return False
    items = [own for each in re.split("[,;/|]", sentence) if (own := _words(each))]
    if len(items) > 1:
        return len(items) > 2 and expected in items and all(len(own) <= len(expected) + 1 for own in items)
    return words[1:] == expected


def _opens_or_closes_with(words: list[str], expected: list[str]) -> bool:
    size = len(expected)
    opens = words[:size] == expected and not _negated(words[size : size + 2])
    return opens or (words[-size:] == expected and not _negated(words[:-size][-2:]))
