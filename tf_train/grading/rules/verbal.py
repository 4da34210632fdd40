"""Answers that are a letter or words. As mathematics, "cat" would be a product that equals "act".

A response that names several options or labels has chosen none of them.
"""
# ruff: noqa: RUF001, RUF002

import re
import string
from functools import lru_cache

from tf_train.grading.rules.extraction import unwrapped, without_text_commands
from tf_train.grading.rules.languages import AND, OR, UNSPACED, after_cue, in_ascii, spaced

# The letters that other scripts give to options, in order.
_ALPHABETS = ("АБВГД", "أبجده", "アイウエオ", "कखगघ", "কখগঘ", "กขคง")
_IN_ORDER = {letter: string.ascii_uppercase[place] for row in _ALPHABETS for place, letter in enumerate(row)}
_LOOKS_LIKE = {"А": "A", "В": "B", "С": "C", "Е": "E"}
_OPTION = f"[A-Z{''.join(_IN_ORDER | _LOOKS_LIKE)}]"

LETTER = re.compile(rf"\(?({_OPTION})\)?")
WORDS = re.compile(r"[^\W\d_]{2,}(?:[ ,.'\u2019-]+[^\W\d_]+)*\.?")

_GOES_ON = (
    r"because|since|(?:as|is|ist|weil|denn|est|car|parce|es|porque|ya|é|è|pois|perché|karena|vì|потому|так|है)(?!\w)"
)
_SMALL = r"[a-zà-ÿа-я]"
# After a bracket comes the option's own text, which may begin with a capital: "(C) I and II", "(B) X-rays".
_SECOND_OPTION = (
    rf"(?!\)?, {_OPTION} is )(?:\)?\s*(?:,|&|{AND}|{OR})\s*| |\) (?=\(?{_OPTION}\)))\(?{_OPTION}\b"
    rf"(?!['\u2019]|[-.(]\w| =| (?!{_GOES_ON}|(?:{AND}|{OR}) ){_SMALL})"
)
_OPTION_TEXT = (
    rf"(?: (?!(?i:{_GOES_ON}|(?:not|but|than|unlike|over|vs|both|all|neither|only|are)\b))[\w$%'-]+,?){{1,4}}"
)
_OPTIONS_IN_A_ROW = rf"\){_OPTION_TEXT}(?: \(?{_OPTION}\){_OPTION_TEXT}){{1,9}}\.?(?:\n|$)"  # "C) Paris D) Rome"
# "A" and "I" are words too, so a letter counts only if no ordinary word follows it.
_LEADING_LETTER = re.compile(
    r"(?:[^\w-]|_|- )*(?:(?i:option|choice|(?:la |l'|die |a )?(?:option|opción|opção|opzione|letra|alternativa)"
    r"|la|вариант|选项|選項) )?"
    rf"([A-Z]|{_OPTION}(?= ?(?:[^\w\s\u0900-\u0e7f]|\n|$|です)))(?![^\W{UNSPACED}])(?!['\u2019](?!d[iı]r))"
    rf"(?! (?!{_GOES_ON}){_SMALL}| ?(?:ではな|ではあり|不|错|錯|[이가] 아))"
    # a formula, or a second option
    rf"(?![\^_/+*\\=#]|-\S|{_SECOND_OPTION}|{_OPTIONS_IN_A_ROW})"
)
_OPTION_LINE = re.compile(r"^[^\w\n]*([A-Z])[.):]", re.MULTILINE)
_SENTENCE_END = re.compile(r"(?<=[\w)]{2}[.!?])\s|\n")
_SURE_END = re.compile(r"(?<=[.!?])\s+(?=[A-Z][a-z ]|[^\W\x00-\x7f])|\n")  # "Mar. 5" goes on
_WORD = re.compile(r"\w+(?:['\u2019-]\w+)*")
# Where there are no spaces, these are what parts an answer from the rest of its sentence.
_PARTICLE = re.compile("(不是|或者|还是|還是|[是为為或和は]|または|ではありません|ではない|ไม่ใช่|คือ|หรือ)")
_POLITE_ENDING = re.compile(r"(?:です|である|でした|입니다|이다|예요|이에요|ครับ|ค่ะ| है)(?=[.!,\s]|$)")
_OPPOSITES = ({"yes", "no"}, {"true", "false"})
_LEAD_IN = re.compile(
    r"an?|the|is|it|[a-z]+['\u2019]s|in|on|at|to|by|from|so|thus|hence|therefore|yes|well|just|answer|maybe|perhaps"
    r"|(?:definite|certain|clear|sure|probab|like|obvious)ly|overall|indeed|of|[是为為は]|คือ"
    r"|this|that|i|was|be|did|does|because|with|for|but|think|(?:seem|look|sound|say)s?"
    r"|ist|est|es|é|è|это|der|die|das|l[ae]|el|il"
)
_NEGATION = re.compile(rf"not|never|\w+n['\u2019]t|nicht|keine?|pas|não|niet|не|不是|では\w+|ไม่ใช่|아닙니다|{OR}")
_CONTRAST = re.compile(r"(?<=\w), (?:and )?not [\w-]+\W*$")  # as in "Positive, not negative"
# "Positive sentiment" and "Pacific Ocean" are one label each.
_KIND_OF_LABEL = re.compile(
    r"sentiment|review|tone|label|class|category|intent|topic|e?mail|message|statement|number"
    r"|ocean|sea|river|desert|mountains|gas|language|colou?r|dynasty|empire"
)
_HEADING = re.compile(
    rf"(?:final |the )?(?:answer|{_KIND_OF_LABEL.pattern}|classification|explanation|result|output|response)"
    r"|sure|ok(?:ay)?|certainly|of course|well"
)

_LABEL_SETS = [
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


def could_be_a_product(reference: str, marked: str | None) -> bool:
    """A reference such as "mn" or "xyz". Hardly any answer is a word of two letters, or a run of the alphabet."""
    if marked and unwrapped(marked).isalpha():  # AL and LA are two labels
        return False
    letters = reference.strip("$ ").lower()
    return bool(marked) and (len(letters) == 2 or letters in string.ascii_lowercase) and letters not in ("no", "up")


def chosen_letter(response: str, marked: str | None) -> str | None:
    after = without_text_commands(marked or response)
    if (cued := after_cue(after)) is not None or marked:
        stated = _LEADING_LETTER.match(spaced(after if cued is None else cued))
        return stated[1] if stated else None
    if len(set(_OPTION_LINE.findall(after))) > 1:
        return None  # it lists the options
    lines = spaced(after).strip().splitlines() or [""]
    found = _LEADING_LETTER.match(lines[0]) or _LEADING_LETTER.match(lines[-1])
    return found[1] if found else None


def stated_letter(response: str) -> str | None:
    return chosen_letter(response, None) if after_cue(response) is not None else None


def latin_letter(letter: str, beside: str = "") -> str:
    """A Cyrillic В is the third option where options are lettered in Cyrillic, and else a B in the wrong font."""
    is_in_order = re.search(r"(?<!\w)Б[.):]|^[АБВГД]$", beside, re.MULTILINE)
    return (_LOOKS_LIKE | _IN_ORDER if is_in_order else _IN_ORDER | _LOOKS_LIKE).get(letter, letter)


def grade_words(response: str, marked: str | None, reference: str, question: str) -> tuple[str | None, bool]:
    """The stated answer, and whether it is the reference."""
    expected = _words(reference)
    if marked:
        return marked, unwrapped(marked).casefold().strip(" .").split() == unwrapped(reference).casefold().split()
    candidates, label = answer_sentences(response), " ".join(expected)
    rivals, cued = _rivals_of(label, spaced(in_ascii(question))), after_cue(response)
    if _is_only_labels(whole := response if cued is None else cued, label, rivals):
        return whole.strip() or None, False
    candidates = [_CONTRAST.sub("", each) for each in candidates]
    plain = [_without_hedges(" ".join(_parted(each).split()), label, rivals) for each in candidates]
    if opposites := next((each for each in _OPPOSITES if len(expected) == 1 and expected[0] in each), None):
        said = next(filter(None, (_stated_opposite(_words(each), opposites) for each in plain)), None)
        return said, said == expected[0]
    kinds = set(re.findall(r"\b(?:which|what) (\w+)", question.casefold())) - rivals
    for sentence, unhedged in zip(candidates, plain, strict=True):
        if _opens_or_closes_with(_words(unhedged), expected) and not _is_another_label(sentence, reference, kinds):
            return reference, True
    return candidates[-1].strip() or None, False


def answer_sentences(response: str) -> list[str]:
    """The one after "answer is", or else the first and the last."""
    if (cued := after_cue(response)) is not None:
        return [_POLITE_ENDING.sub("", _sentences(cued)[0])]
    sentences = _sentences(response.strip())
    return [_POLITE_ENDING.sub("", each) for each in (sentences[0], sentences[-1])]


def stated_passage(response: str) -> str:
    """The line after "answer is", up to the end of its sentence, or else the whole response."""
    cued = after_cue(response := response.strip())
    return response if cued is None else _POLITE_ENDING.sub("", _SURE_END.split(cued, maxsplit=1)[0])


def last_sentence(text: str) -> str:
    return _sentences(text)[-1].strip()


def _sentences(text: str) -> list[str]:
    return [each for each in _SENTENCE_END.split(text) if each.strip()] or [""]


def _parted(text: str) -> str:
    return spaced(_PARTICLE.sub(r" \1 ", text))


def _words(text: str) -> list[str]:
    return _WORD.findall(_parted(_POLITE_ENDING.sub("", text)).casefold())


def _negated(neighbours: list[str]) -> bool:
    return any(map(_NEGATION.fullmatch, neighbours))


def _stated_opposite(words: list[str], opposites: set[str]) -> str | None:
    """It opens or closes the sentence. "There is no doubt" says neither yes nor no."""
    for said in sorted(opposites, key=lambda each: words[:1] != [each]):
        if words[:1] == [said] and words[1:2] != ["or"]:
            return said
        if words[-1:] == [said] and not _negated(words[-2:-1]):
            return said
    return None


def _is_another_label(sentence: str, reference: str, kinds: set[str]) -> bool:
    """As "West Virginia" or "very positive", or a list of the labels to choose from. `kinds` are what is asked for."""
    expected = _words(reference)
    if re.search(rf"(?i)\w ?[/|] ?{re.escape(reference)}\W*$|^\W*{re.escape(reference)} ?[/|] ?\w", sentence):
        return True
    named, colon, stated = sentence.rpartition(":")
    if colon and _words(named)[: len(expected)] == expected:  # the rest explains it
        return False
    words = _words(stated)
    others = [word for word in words if word not in expected]
    if not others or any(map(_LEAD_IN.fullmatch, others)):
        return False
    items = [own for each in re.split(r"[,;&]|\band\b|和", stated) if (own := _words(each))]
    if len(items) > 2:
        return expected in items and all(len(own) <= len(expected) + 1 for own in items)
    if len(items) == 2:  # a name may be followed by where it is, as in "Paris, France"
        is_placed = "," in stated and reference.istitle()
        return expected in items and not is_placed and all(len(own) <= len(expected) for own in items)
    if words[:-1] == expected:
        is_kind = words[-1] in kinds or _KIND_OF_LABEL.fullmatch(words[-1])
        return not is_kind and not re.search(r"\(|\s[-\u2013\u2014]\s", stated)
    is_one_style = stated.islower() or stated.isupper() or stated.istitle()
    is_bare_list = is_one_style and len(words) <= 6 and re.fullmatch(r"[\w\s]+", stated) and stated.isascii()
    return words[1:] == expected or bool(is_bare_list)


def _opens_or_closes_with(words: list[str], expected: list[str]) -> bool:
    size = len(expected)
    opens = words[:size] == expected and not _negated(words[size : size + 2])
    return opens or (words[-size:] == expected and not _negated(words[:-size][-2:]))


@lru_cache(maxsize=1 << 12)
def _rivals_of(label: str, question: str) -> frozenset[str]:
    """The other labels of its well-known set, and those that the question lists beside it."""
    rivals = {each for family in _LABEL_SETS if label in family for each in family}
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


def _without_hedges(text: str, label: str, rivals: frozenset[str]) -> str:
    """With a mark in place of each run of labels, such as "positive, negative". "Yes, no doubt" has none."""
    if not rivals:
        return text
    one = "|".join(map(re.escape, sorted({label, *rivals}, key=len, reverse=True)))
    gap = rf"(?:[\s,;/|&+\"'*()\[\]]|\b(?:{AND}|{OR}|maybe|perhaps|possibly|vs\.?)\b|\s-\s){{1,8}}?"
    run = rf"(?<![\w-])(?<!not )(?:{one})(?:{gap}(?:{one})(?![\w-])){{1,20}}(?! [^\W{UNSPACED}])"

    def mark(found: re.Match[str]) -> str:
        return "several_labels" if len(set(re.findall(rf"(?<![\w-])(?:{one})\b", found[0]))) > 1 else found[0]

    return re.sub(run, mark, text.casefold())


def _is_only_labels(text: str, label: str, rivals: frozenset[str]) -> bool:
    """A list with a label on each line or in each sentence."""
    lines = [each.strip(" -*•\"'") for each in re.split(r"\n", re.sub(r"(?m)^ ?\d{1,2}[.)]", "", text.casefold()))]
    lines = [each.rstrip(".") for each in lines if each]
    lines = [each for each in lines if each in (label, *rivals) or not _HEADING.fullmatch(each)]
    is_column = all(len(each.split()) <= len(label.split()) and re.fullmatch(r"[\w -]+", each) for each in lines)
    sentences = {each.strip() for each in re.split(r"[.!\n]", text.casefold())} - {""}
    return (is_column and len(set(lines)) > 1) or (len(sentences) > 1 and sentences <= {label, *rivals})
