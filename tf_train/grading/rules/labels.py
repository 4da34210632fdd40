"""A response that names several labels has chosen none of them."""

import re
from functools import lru_cache

from tf_train.grading.rules.languages import AND, OR
from tf_train.grading.rules.scripts import UNSPACED

_FAMILIES = [
    family.split()
    for family in (
        "positive negative neutral mixed",
        "yes no maybe",
        "true false neither",
        "entailment contradiction neutral",
        "spam ham",
        "correct incorrect",
        "valid invalid",
        "safe unsafe",
        "toxic non-toxic",
        "even odd",
        "low medium high",
        "joy sadness anger fear love surprise disgust",
    )
]
_ITEM = r"[\"'`*]{0,2}[^\W\d_]{1,30}+(?:[-_][^\W\d_]{1,30}+){0,3}[\"'`*]{0,2}"
_JOINT = rf"(?: ?[,;/|&] ?(?:(?:{AND}|{OR}) )?| (?:{AND}|{OR}) |\n[-*] )"
_MOST_READ = 4000  # characters of a question


@lru_cache(maxsize=1 << 12)
def rivals_of(label: str, question: str) -> frozenset[str]:
    """The other labels of its well-known set, and those that the question lists beside it."""
    rivals = {each for family in _FAMILIES if label in family for each in family}
    own = rf"[\"'`*]{{0,2}}{re.escape(label)}\b[\"'`*]{{0,2}}"
    listing = rf"(?<!\w)(?:{_ITEM}{_JOINT}){{0,20}}{own}(?:{_JOINT}{_ITEM}){{0,20}}"
    question = question.casefold()
    for text in {question[:_MOST_READ], question[-_MOST_READ:]} if label in question else ():
        for found in re.finditer(listing, text):
            items = [each.strip("\"'`*") for each in re.split(_JOINT, found[0])]
            # "Paris, France" is no list.
            if len(items) > 2 or re.search(rf"[/|\n]| (?:{OR}) ", found[0]):
                rivals.update(items)
    return frozenset(rivals - {label})


def without_hedges(text: str, label: str, rivals: frozenset[str]) -> str:
    """With a mark in place of each run of labels, such as "positive, negative". "Yes, no doubt" has none."""
    if not rivals:
        return text
    one = "|".join(map(re.escape, sorted({label, *rivals}, key=len, reverse=True)))
    gap = rf"(?:[\s,;/|&+\"'*()\[\]]|\b(?:{AND}|{OR}|maybe|perhaps|possibly|vs\.?)\b|\s-\s){{1,8}}?"
    run = rf"(?<![\w-])(?<!not )(?:{one})(?:{gap}(?:{one})(?![\w-])){{1,20}}(?! [^\W{UNSPACED}])"

    def mark(found: re.Match[str]) -> str:
        return "several_labels" if len(set(re.findall(rf"(?<![\w-])(?:{one})\b", found[0]))) > 1 else found[0]

    return re.sub(run, mark, text.casefold())


def is_only_labels(text: str, label: str, rivals: frozenset[str], heading: re.Pattern[str]) -> bool:
    """A list with a label on each line or in each sentence."""
    lines = [each.strip(" -*•\"'") for each in re.split(r"\n", re.sub(r"(?m)^ ?\d{1,2}[.)]", "", text.casefold()))]
    lines = [each.rstrip(".") for each in lines if each]
    lines = [each for each in lines if each in (label, *rivals) or not heading.fullmatch(each)]
    is_column = all(len(each.split()) <= len(label.split()) and re.fullmatch(r"[\w -]+", each) for each in lines)
    sentences = {each.strip() for each in re.split(r"[.!\n]", text.casefold())} - {""}
    return (is_column and len(set(lines)) > 1) or (len(sentences) > 1 and sentences <= {label, *rivals})
