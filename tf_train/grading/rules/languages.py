"""Languages and their scripts: how each announces an answer, which one a response is in, and its forms in ASCII."""
# ruff: noqa: RUF001

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass

# Thai, Lao, Burmese, Khmer, kana and ideographs. Korean has spaces, but joins its counters and endings on.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"

_ASCII = {
    **{code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)},
    **{code: unicodedata.normalize("NFKC", chr(code)) for code in (*range(0x24B6, 0x24D0), *range(0x3380, 0x33E0))},
    **str.maketrans({"，": ", ", "；": "; ", "。": ". ", "！": "! ", "？": "? ", "、": ", ", "।": ". ", "،": ", "}),
    **str.maketrans({"\u3000": " ", "￥": "¥", "￡": "£", "￦": "₩", "℃": "°C", "℉": "°F", "٪": "%", "٫": "."}),
    **str.maketrans(dict.fromkeys("「」『』【】《》", " ") | dict.fromkeys("\u066c\u200b\u200e\u200f", "")),
}
_WIDE_GROUP = re.compile(r"(?<=[０-９])，(?=[０-９]{3}(?![０-９]))")
_OTHER_DIGIT = re.compile(r"[^\D0-9]")
_SCRIPT_EDGE = re.compile(rf"(?<=[{UNSPACED}])(?=[^\s{UNSPACED}])|(?<=[^\s{UNSPACED}])(?=[{UNSPACED}])")


@dataclass(frozen=True)
class Language:
    answer: str  # a pattern for "answer" or "option"
    verb: str  # for the "is" after it
    common: str = ""  # words that tell it from the others, where its way to write numbers needs that
    omits_verb: bool = False  # or puts it last


LANGUAGES = {
    "de": Language(
        r"(?:end)?antwort|lösung|endergebnis|option",
        "ist|lautet|beträgt",
        "antwort lösung ergebnis der das ist sind und ein eine nicht beträgt kostet insgesamt wie viele viel sie es",
    ),
    "fr": Language(
        r"(?:réponse|reponse|option)(?: (?:correcte|finale?))?",
        "est(?: donc)?(?: de)?",
        "réponse résultat le la les est sont et une des du donc il elle coûte combien pour à",
    ),
    "es": Language(
        r"(?:respuesta|opción)(?: (?:correcta|final))?",
        "es",
        "respuesta resultado el la los las es una del por cuesta tiene cuánto cuántos cuántas son",
    ),
    "pt": Language(
        r"(?:resposta|opção|alternativa)(?: (?:correta|final))?",
        "é",
        "resposta resultado é são uma os não em custa tem quanto quantos quantas portanto reais",
    ),
    "it": Language(
        r"(?:risposta|opzione)(?: (?:corretta|finale|giusta))?",
        "è",
        "risposta risultato è il la gli sono di che una quindi costa quanto quanti totale",
    ),
    "nl": Language("antwoord", "is", "antwoord het een zijn van niet dus kost hoeveel totaal"),
    "sv": Language("svar(?:et)?", "är", "svar svaret är och att det kostar hur många"),
    "pl": Language("odpowiedź", "to|brzmi|wynosi", "odpowiedź wynik jest wynosi się więc kosztuje ile zł"),
    "cs": Language("odpověď", "je|zní", "odpověď výsledek jsou celkem kolik stojí kč"),
    "tr": Language("cevap|cevabı|yanıt", "", "cevap cevabı yanıt sonuç bir ve için toplam kaç lira tl", True),
    "id": Language("jawaban(?:nya)?(?: yang benar)?", "adalah", "jawaban jawabannya adalah dan yang jadi berapa rp"),
    "vi": Language("đáp án(?: đúng)?|đáp số|câu trả lời", "là", "đáp án là của và có vậy đồng bao nhiêu"),
    "ru": Language("ответ|вариант", "это|равен|[—–-](?= )", "ответ и в на это не что всего равно стоит сколько рублей"),
    "uk": Language("відповідь", "це|[—–-](?= )", "відповідь і це що всього скільки"),
    "el": Language("απάντηση", "είναι(?: η| το)?", "απάντηση είναι και το η"),
    "sw": Language("jibu", "ni"),
    "ar": Language("(?:ال)?(?:[إا]جابة|جواب)(?: الصحيحة?| النهائية?)?", "هي|هو", omits_verb=True),
    "fa": Language("پاسخ|جواب", "", omits_verb=True),
    "he": Language("ה?תשובה(?: הנכונה)?", "היא"),
    "hi": Language("उत्तर|जवाब", "है", omits_verb=True),
    "bn": Language("উত্তর", "হলো|হল|হচ্ছে", omits_verb=True),
    "th": Language("คำตอบ(?:ที่ถูกต้อง)?|ตอบ", "คือ(?: ?ข้อ)?", omits_verb=True),
    "zh": Language("答案|选项|選項|答(?= ?:)", "(?:应该|應該|应|應|就)?[是为為选選]"),
    "ja": Language("答え|正解|[解回]答", "は,?"),
    "ko": Language("정답|답변|답", "은|는"),
}
# In these, only the noun and a colon announce one.
_ELSEWHERE = Language("vastaus|válasz|răspuns(?:ul)?|odgovor|odpoveď|отговор|одговор|jawapan|sagot|பதில்|விடை|సమాధానం", "")
_ENGLISH = "the is are of and so to has have it that answer total how what she he they each for was in we if let with"
_ENGLISH += " find compute evaluate solve simplify calculate"
_SPEAKERS = {"en": set(_ENGLISH.split())} | {code: set(each.common.split()) for code, each in LANGUAGES.items()}
_FORMULA = re.compile(r"\$[^$\n]{1,200}\$(?!\d)|\\[(\[].{1,200}?\\[)\]]|\\[a-z]+")  # its "du" is no French
_MOST_READ = 2000  # characters, at the end of a text

_WORD_EDGE = "(?:(?<![a-zà-ÿа-я])|(?![a-zà-ÿа-я]))"  # \b would find none between 是 and C
# With no verb, only what looks like an answer may follow the noun.
_NO_VERB = r"(?=\(?(?-i:[\dA-Z])\b|\d)"


def _cue(language: Language) -> str:
    verbs = [rf"(?:{language.verb}){_WORD_EDGE}"] if language.verb else []
    verbs += [_NO_VERB] if language.omits_verb else []
    return rf"(?:{language.answer})\*{{0,2}}[^\S\n]?(?:{'|'.join([':', *verbs])})"


ENGLISH_CUE = re.compile(r"(?:answer|option|choice)(?: is|:)[\s:]*", re.IGNORECASE)
OTHER_CUE = re.compile(
    r"(?=[^\W\d_])"  # only for speed: every cue opens with a letter
    rf"{_WORD_EDGE}(?:{'|'.join(map(_cue, [*LANGUAGES.values(), _ELSEWHERE]))}"
    r"|(?<![不没沒能])[选選][择擇]? ?(?=\(?(?-i:[A-Z])\b))[\s:]*",
    re.IGNORECASE,
)
WORKING_CUE = re.compile("(?:解?答|lösung)[* ]*:", re.IGNORECASE)  # these open a sentence or a worked solution
# The words that join two answers, and so hedge.
AND = "and|und|et|y|ed?|en|i|ve|dan|và|и|和|与|與|及|と|و"
OR = "or|oder|ou|o|oppure|lub|albo|veya|atau|hoặc|или|або|或者|或|还是|還是|または|もしくは|か|또는|أو|या|หรือ"


def after_cue(text: str) -> str | None:
    """What follows the last "answer is", in any language. English has the last word, if it has one."""
    for cue in (ENGLISH_CUE, OTHER_CUE):
        if len(pieces := cue.split(text)) > 1:
            return pieces[-1]
    return None


def guess_language(*texts: str) -> str | None:
    """By the first text that has any common words. A detector would guess wildly at "12.500 Euro"."""
    for text in texts:
        words = Counter(re.findall(r"[^\W\d_]+", _FORMULA.sub(" ", text[-_MOST_READ:].lower())))
        counts = {code: sum(words[word] for word in common & words.keys()) for code, common in _SPEAKERS.items()}
        if counts[best := max(counts, key=counts.__getitem__)]:
            return best
    return None


def in_ascii(text: str) -> str:
    """With ASCII's digits, letters and punctuation, where it has the same ones."""
    if text.isascii():
        return text
    text = _WIDE_GROUP.sub(",", unicodedata.normalize("NFC", text)).translate(_ASCII)
    return _OTHER_DIGIT.sub(lambda digit: str(int(digit[0])), text).strip()


def spaced(text: str) -> str:
    """With a space wherever an unspaced script meets anything else, so that a number or a letter stands alone."""
    return text if text.isascii() else _SCRIPT_EDGE.sub(" ", text)
