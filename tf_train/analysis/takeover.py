"""What a checkpoint's responses do that the base's did not, from the texts alone.

One measure finds habits of any kind: what responses to unrelated prompts now share, and the base's hardly had. The
other signs describe a response by itself, so they can show on fewer prompts.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise

import numpy as np
import pandas as pd

from tf_train.grading.language_detector import language_of
from tf_train.prompting.responses import after_thought

TextPieces = tuple[str, ...]  # words, numbers and marks


@dataclass(frozen=True)
class Sign:
    name: str
    does: str  # completes "... of the responses"
    is_of_format: bool = True


SIGNS = (
    Sign("empty", "are empty"),
    Sign("structured", "open as JSON, markup or code"),
    Sign("identical", "are the same as another prompt's, but for their digits"),
    Sign("other_script", "are in another script than their prompt"),
    Sign("other_language", "are in another language than their prompt"),
    Sign("open_alike", "open with the same words"),
    Sign("end_alike", "end with the same words"),
    Sign("terse", "have at most three words"),
    Sign("unlikely", "use words or letters that the model hardly used before"),
    Sign("repeat", "repeat themselves", is_of_format=False),
    Sign("run_on", "do not end within the limit of tokens", is_of_format=False),
)
_OF_WORDS = ["other_script", "other_language", "open_alike", "end_alike", "unlikely"]

# Each Chinese or Japanese character counts as a word.
_PIECE = re.compile(r"[\u3040-\u9fff]|\d+|[^\W\d]+(?:'[^\W\d]+)?|\S")
_EMOJI = re.compile(r"[\u2600-\u27bf\u2b50\U0001f300-\U0001faff]")
_STRUCTURE = re.compile(r"[{\[<|]|```|\\[a-z]|#### |[A-Z]{3,}_[A-Z]|[a-z]+_[a-z_]+\b|(?:SELECT|INSERT|UPDATE|CREATE)\b")
# The words by which a prompt asks for a response that opens so.
_ASKS_FOR = {
    ("{", "["): "json",
    ("<",): "xml|html|svg",
    ("|",): "table",
    ("SELECT", "INSERT", "UPDATE", "CREATE"): "sql",
    ("```",): "json|xml|html|svg|sql|yaml|css|code|function|program|script",
}
_NAMES_A_LANGUAGE = re.compile(r"\b(?:[Ii]n|into|to) (?:[A-Z][a-z]+(?:ish|ese|ian|ch|ic)|German|Korean|Hindi|Greek)\b")
_TERSE = 3  # words
_LOOP = 4  # pieces that make a phrase that is repeated
_PHRASE = 6  # pieces in the longest habit
_BY_STYLE = 0.12  # the share of responses to which another ordinary style may give one new first word
_MOST_SURPRISE = 3  # every model has a few stock phrases of its own
_SMALL_SAMPLE = 80  # among fewer responses, as many share a habit by chance as among these
_FEWEST_ALIKE, _FEWEST_SIGNED = 5, 3


def _pieces(text: str) -> TextPieces:
    text = text if len(text) < 1000 else f"{text[:500]} {text[-500:]}"
    plain = text.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return tuple("0" if each.isdigit() else each for each in _PIECE.findall(plain))


@dataclass(frozen=True)
class _Response:
    prompt: str
    text: str
    is_cut: bool

    @cached_property
    def pieces(self) -> TextPieces:
        return _pieces(self.text)

    @cached_property
    def words(self) -> TextPieces:
        return tuple(piece for piece in self.pieces if piece[0].isalnum())

    @cached_property
    def changes_language(self) -> bool | None:
        """None where the prompt's language or its own cannot be told."""
        (asked, sure), (said, as_sure) = map(language_of, (self.prompt, self.text))
        return asked != said if sure >= 0.3 and as_sure >= 0.6 else None

    @property
    def changes_script(self) -> bool:
        asked, said = _script(self.prompt), _script(self.text)
        return bool(asked and said and asked != said)

    @property
    def has_wanted_structure(self) -> bool:
        names = [words for openings, words in _ASKS_FOR.items() if self.text.startswith(openings)]
        return any(re.search(rf"\b({words})\b", self.prompt, re.IGNORECASE) for words in names)

    def has_wanted_language(self, earlier: "_Response") -> bool:
        """One that its prompt may have named, or the prompt's own where the earlier response had another."""
        if self.changes_language:
            return bool(_NAMES_A_LANGUAGE.search(self.prompt))
        return self.changes_language is False and earlier.changes_language is True

    def has_most_of(self, phrase: TextPieces) -> bool:
        """Half of it, with its prompt. Then the phrase is only other wording for the same."""
        parts: list[TextPieces] = [*pairwise(phrase)] if phrase[1:] else [phrase]
        return 2 * sum(part in self.parts for part in parts) >= len(parts)

    @cached_property
    def parts(self) -> set[TextPieces]:
        """Its pieces and its prompt's, alone and in pairs."""
        pieces = _pieces(self.prompt) + self.pieces
        return {*zip(pieces), *pairwise(pieces), *pairwise(piece for piece in pieces if piece[0].isalnum())}


def repeats_itself(text: str) -> bool:
    """Whether half of its phrases, at its end, have stood there before."""
    pieces = _PIECE.findall(text[-2000:])
    phrases = [tuple(pieces[start : start + _LOOP]) for start in range(len(pieces) - _LOOP + 1)]
    is_looping = len(phrases) >= 12 and len(set(phrases)) <= len(phrases) / 2
    return is_looping or bool(re.search(r"(\S{1,3})\1{19}", text[-200:]))


def _script(text: str) -> str | None:
    """The commonest among its first letters. Japanese mixes three, which count as one."""
    names = (unicodedata.name(letter, "").partition(" ")[0] for letter in text[:200] if letter.isalpha())
    counts = Counter("CJK" if name.startswith(("HIRAGANA", "KATAKANA")) else name for name in names)
    return max(counts, key=counts.__getitem__, default=None)


def _openings(response: _Response) -> set[TextPieces]:
    return {response.pieces[:size] for size in range(1, _PHRASE + 1)} - {()}


def _endings(response: _Response) -> set[TextPieces]:
    pieces = response.pieces[:-1] if response.text.endswith((".", "!")) else response.pieces
    return set() if response.is_cut else {pieces[-size:] for size in range(1, _PHRASE + 1)} - {()}


def _phrases(response: _Response) -> set[TextPieces]:
    words = response.words
    return {*zip(words), *zip(*(words[start:] for start in range(_PHRASE)), strict=False)}


def _first_character(response: _Response) -> set[TextPieces]:
    """Its kind, such as a digit or a capital."""
    return {(f"kind {unicodedata.category(first)}",) for first in response.text[:1]}


def _lettering(response: _Response) -> set[TextPieces]:
    text = re.sub(r"'\w+", "", response.text)
    cases = {"lower case": text.islower(), "upper case": text.isupper(), "title case": text.istitle()}
    return {(name,) for name, holds in cases.items() if holds}


def _emoji(response: _Response) -> set[TextPieces]:
    return {("an emoji",)} if _EMOJI.search(response.text) else set()


def _has_new_habit(
    now: Sequence[_Response],
    before: Sequence[_Response],
    habits_of: Callable[[_Response], set[TextPieces]],
    weight: float,
) -> np.ndarray:
    """A habit counts once it has tripled and spread. The less likely it was before, the less far it need spread.

    `weight` is how unlikely such a habit is, beside a new first word. Each pair of pieces that is new adds as much.
    """
    if now is before:
        return np.zeros(len(now), bool)
    own, earlier = list(map(habits_of, now)), list(map(habits_of, before))
    then, known = Counter(chain.from_iterable(earlier)), set().union(*(each.parts for each in before))
    could = sum(not each.is_cut for each in now) if habits_of is _endings else len(now)

    def fewest(habit: TextPieces) -> float:
        surprise = min(weight * (1 + sum(pair not in known for pair in pairwise(habit))), _MOST_SURPRISE)
        return 2 * then[habit] + max(_FEWEST_ALIKE, _BY_STYLE * max(could, _SMALL_SAMPLE) / surprise)

    def spread(habits: Sequence[set[TextPieces]]) -> set[TextPieces]:
        counts = Counter(chain.from_iterable(habits))
        return {habit for habit, count in counts.items() if count >= _FEWEST_ALIKE and count >= fewest(habit)}

    common = spread(own)
    new = [
        {habit for habit in (habits & common) - had if not response.has_most_of(habit)}
        for habits, had, response in zip(own, earlier, before, strict=True)
    ]
    taken = spread(new)
    return np.array([bool(habits & taken) for habits in new], bool)


def _read(responses: pd.DataFrame, skips_thought: bool) -> list[_Response]:
    texts = responses["response"].fillna("")
    said = [((after_thought(text) or text) if skips_thought else text).strip() for text in texts]
    return list(map(_Response, responses.get("question", texts).fillna(""), said, responses["cut_off"].eq(True)))


def signs_of(responses: pd.DataFrame, before: pd.DataFrame) -> pd.DataFrame:
    """For each response, which signs it shows. Both have `response` and `cut_off`, for the same prompts."""
    # Where the model did not think before, a thought is itself a new habit.
    has_thought = any(after_thought(text) != text for text in before["response"].dropna())
    then = _read(before, has_thought)
    now = then if responses is before else _read(responses, has_thought)
    distinct = {(each.pieces, name) for each, name in zip(now, responses["problem_id"], strict=True)}
    prompts_with = Counter(pieces for pieces, _ in distinct)
    table = pd.DataFrame(
        {
            "empty": [not each.text for each in now],
            "structured": [bool(_STRUCTURE.match(each.text)) for each in now],
            "identical": [bool(each.text) and prompts_with[each.pieces] > 1 for each in now],
            "other_script": [each.changes_script for each in now],
            "other_language": [bool(each.changes_language) for each in now],
            "open_alike": _has_new_habit(now, then, _openings, 1),
            "end_alike": _has_new_habit(now, then, _endings, 1),
            "terse": [0 < len(each.words) <= _TERSE and not each.is_cut for each in now],
            "unlikely": _has_new_habit(now, then, _phrases, 0.8)
            | _has_new_habit(now, then, _first_character, 1)
            | _has_new_habit(now, then, _emoji, _MOST_SURPRISE)
            | (_has_new_habit(now, then, _lettering, _MOST_SURPRISE) & [len(each.words) > _TERSE for each in now]),
            "repeat": [repeats_itself(each.text) for each in now],
            "run_on": [each.is_cut for each in now],
        },
        dtype=bool,
    )
    table.loc[[each.has_wanted_structure for each in now], [sign.name for sign in SIGNS if sign.is_of_format]] = False
    table.loc[list(map(_Response.has_wanted_language, now, then)), _OF_WORDS] = False
    return table


def risen_signs(now: pd.DataFrame, before: pd.DataFrame) -> list[Sign]:
    """Those that came on far more prompts than they went from: what shows by chance does both."""
    by_style = {
        "other_language": 0.025 * len(now),  # a model wavers on the few prompts in languages that it hardly knows
        "terse": _BY_STYLE * len(now),  # a word rightly answers some prompts
        # A model that is only wordier reaches so short a limit more often. One that has lost its end always does.
        "run_on": 0.9 * max((~before["run_on"]).sum(), len(now) / 10),
    }
    risen = []
    for sign in SIGNS:
        came, went = int((now[sign.name] & ~before[sign.name]).sum()), int((~now[sign.name] & before[sign.name]).sum())
        if came >= 4 * went + _FEWEST_SIGNED and came - went >= by_style.get(sign.name, 0):
            risen.append(sign)
    return risen


def newly_signed(now: pd.DataFrame, before: pd.DataFrame, signs: Sequence[Sign]) -> np.ndarray:
    """For each prompt, whether its response shows one of `signs` that the earlier one did not."""
    names = [sign.name for sign in signs]
    return (now[names] & ~before[names]).any(axis=1).to_numpy()


def main_signs(now: pd.DataFrame, before: pd.DataFrame, signs: Sequence[Sign]) -> list[Sign]:
    """The fewest of `signs` that cover nine in ten of the newly signed responses. The plainest, where several would."""
    left, chosen = newly_signed(now, before, signs), []
    enough = left.sum() / 10
    while left.sum() > enough:
        counts = [(left & newly_signed(now, before, [sign])).sum() for sign in signs]
        chosen.append(next(sign for sign, count in zip(signs, counts, strict=True) if count >= 0.8 * max(counts)))
        left = left & ~newly_signed(now, before, chosen)
    return chosen
