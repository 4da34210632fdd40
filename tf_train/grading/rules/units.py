"""Units, currencies and scale words by their names in many languages, which Babel has."""
# ruff: noqa: RUF001

import re
from collections import defaultdict
from functools import cache, lru_cache

from babel import Locale
from babel.numbers import get_currency_name
from babel.units import format_unit

from tf_train.grading.rules.languages import LANGUAGES, in_ascii

# What a name may mean, likeliest first: a pound is a weight or money. It is empty for no unit.
Unit = tuple[str, ...]

_LOCALES = ("en", "en_GB", "en_IN", *LANGUAGES, "zh_Hant")
_MEASURES = {
    "duration": "nanosecond microsecond millisecond second minute hour day week month year decade century",
    "length": "nanometer micrometer millimeter centimeter decimeter meter kilometer inch foot yard mile light-year",
    "area": "square-centimeter square-meter square-kilometer square-inch square-foot square-mile acre hectare",
    "volume": "milliliter liter gallon quart pint cup teaspoon tablespoon cubic-centimeter cubic-meter",
    "mass": "microgram milligram gram kilogram ton tonne ounce pound",
    "digital": "bit byte kilobit kilobyte megabit megabyte gigabit gigabyte terabit terabyte petabyte",
    "speed": "kilometer-per-hour meter-per-second mile-per-hour knot",
    "temperature": "celsius fahrenheit kelvin",
    "energy": "joule kilojoule calorie kilocalorie kilowatt-hour electronvolt",
    "power": "milliwatt watt kilowatt megawatt gigawatt horsepower",
    "electric": "milliampere ampere volt ohm",
    "frequency": "hertz kilohertz megahertz gigahertz",
    "pressure": "pascal kilopascal megapascal atmosphere",
    "force": "newton",
    "angle": "radian",
    "concentr": "mole",
}
_CURRENCIES = "USD EUR GBP JPY CNY INR KRW RUB BRL CHF CAD AUD MXN HKD TRY IDR VND THB PLN SEK UAH ILS NGN"
# Everyday names that Babel lacks. They come first, so that it cannot add a rare meaning before the usual one.
_OTHER_NAMES = {
    "USD CAD AUD MXN HKD": "$ dollar dollars buck bucks dólar dólares dollari доллар доллара долларов ドル 달러",
    "USD": "US$ 美金",
    "CAD": "C$ CA$",
    "AUD": "A$ AU$",
    "HKD": "HK$",
    "BRL": "R$ reais",
    "MXN": "peso pesos",
    "EUR": "€",
    "GBP": "£",
    "pound GBP": "pound pounds pfund livres libras",
    "JPY CNY": "¥",
    "JPY": "yen 円 엔",
    "CNY": "yuan rmb 元 块钱",
    "INR": "₹ Rs Rs. rupee rupees रुपये रुपए",
    "KRW": "₩ won 원",
    "RUB": "₽ ruble rubles rouble roubles руб рубль рубля рублей",
    "CHF": "franc francs franken",
    "TRY": "₺ TL lira",
    "IDR": "Rp rupiah",
    "VND": "₫ đồng",
    "THB": "฿ baht บาท",
    "PLN": "zł",
    "UAH": "₴ грн",
    "ILS": "₪",
    "NGN": "₦",
    "cent": "¢ cent cents centimes centavos céntimos",
    "degree celsius fahrenheit": "° degree degrees grad degrés grados gradi градусов 度 도",
    "celsius": "celsius",
    "fahrenheit": "fahrenheit",
    "second": "s secs",
    "minute": "mins",
    "minute cent": "分",
    "hour": "h hrs 个小时 個小時",
    "year": "yrs",
    "pound": "lbs",
    "kilogram": "kgs kilo kilos 公斤 千克",
    "kilometer": "kms 公里 千米",
    "kilometer-per-hour": "kph kmh",
    "cubic-centimeter": "cc",
    "ton tonne": "ton tons tonne tonnes",
    "calorie kilocalorie": "calorie calories",
    "kilobyte": "KB kb",
    "megabyte": "mb",
    "gigabyte": "gb",
    "terabyte": "tb",
    "decibel": "dB decibel decibels",
    "psi": "psi",
    "kibibyte": "KiB",
    "mebibyte": "MiB",
    "gibibyte": "GiB",
    "megabit-per-second": "Mbps",
    "gigabit-per-second": "Gbps",
}
_OTHER_SCALES = {
    12: "dozen dozens dutzend douzaine douzaines docena docenas",
    100: "hundred hundreds 百 백",
    10**3: "thousands tsd тыс 千 हजार",
    10**5: "lakh lakhs lac lacs",
    10**6: "millions mio mln млн",
    10**7: "crore crores",
    10**9: "billions bn mrd млрд",
    10**12: "trillions",
}
# Units that cannot be a product of letters, and so need no \text{}.
BARE_UNIT = (
    r"(?:milli|centi|kilo)?met(?:er|re)s?|(?:kilo)?grams?|f(?:ee|oo)t|inch(?:es)?|miles per hour|sec(?:ond)?s?"
    r"|min(?:ute)?s?|h(?:ou)?rs?|[ap]\.m\.?|(?:mile|day|week|year|cent|dollar|unit)s?|mph|cm|km|kg|ft"
)
# One amount may be given in both, the larger first.
_PARTS = (
    "year-month week-day day-hour hour-minute minute-second foot-inch pound-ounce kilometer-meter meter-centimeter "
    "kilogram-gram USD-cent EUR-cent"
)
_POWER = re.compile(r"(?:(square|sq\.?)|cubic|cu\.?) (.+)|(.+?) ?(?:\^?([23])|(squared)|cubed)")
_PER = re.compile(r" ?/ ?|-per-| (?:per|an?|each|every|pro|par|por) ")
_SPEED = re.compile(r"(?:meter|mile|foot)-per-(?:hour|second)$")
_LATIN = re.compile(r"[A-Za-z]")


@lru_cache(maxsize=1 << 14)
def unit_named(name: str) -> Unit:
    """Letter case counts in a symbol: a megabit is Mb."""
    name, names = name.replace("²", "2").replace("³", "3").strip(), _unit_names()
    if found := names.get(name) or (len(name) > 1 and names.get(name.casefold())):
        return found
    if len(parts := _PER.split(name)) == 2 and (above := unit_named(parts[0])) and (below := unit_named(parts[1])):
        return tuple(f"{each}-per-{below[0]}" for each in above)
    if power := _POWER.fullmatch(name):
        shape = "square" if power[1] or power[5] or power[4] == "2" else "cubic"
        return tuple(f"{shape}-{each}" for each in names.get(power[2] or power[3], ()))
    return ()


def conflict(one: Unit, other: Unit) -> bool:
    """An answer may leave out its unit, or the "per day" of it. A speed is no distance, though."""
    return bool(one and other) and not any(_agree(*sorted((a, b), key=len)) for a in one for b in other)


def is_part_of(smaller: Unit, larger: Unit) -> bool:
    return any(f"{whole}-{part}" in _PARTS.split() for whole in larger for part in smaller)


def _agree(short: str, long: str) -> bool:
    return short == long or (long.startswith(f"{short}-per-") and not _SPEED.search(long))


@cache
def _unit_names() -> dict[str, Unit]:
    names: dict[str, list[str]] = defaultdict(list)
    for units, spellings in _OTHER_NAMES.items():
        for name in spellings.split():
            names[name] += units.split()
    for unit in " ".join(_MEASURES.values()).split():
        names[unit] = names[unit] or [unit]
    for locale in map(Locale.parse, _LOCALES):
        for name, unit in _names_in(locale):
            # Another language's "an" or "ay" would be found all over English.
            is_clear = locale.language == "en" or len(name) > 2 or not _LATIN.match(name)
            if name and is_clear and unit not in names[name]:
                names[name].append(unit)
    for name in [name for name in names if len(name) > 1 and not (name.isupper() and len(name) == 3)]:
        names.setdefault(name.casefold(), names[name])
    return {name: tuple(units) for name, units in names.items()} | {"usd": ("USD",), "eur": ("EUR",)}


def _names_in(locale: Locale) -> list[tuple[str, str]]:
    counts = (1, 2, 5) if "few" in locale.plural_form.tags else (1, 2) if locale.plural_form.tags else (2,)
    names = [(code, code) for code in _CURRENCIES.split()]
    names += [(get_currency_name(code, count, locale), code) for code in _CURRENCIES.split() for count in counts]
    for kind, units in _MEASURES.items():
        for unit in units.split():
            spelt = [format_unit("", f"{kind}-{unit}", "short", locale=locale)]
            spelt += [format_unit(count, f"{kind}-{unit}", "long", locale=locale) for count in counts]
            names += [(re.sub(r"\d", "", each), unit) for each in spelt]
    return [(" ".join(in_ascii(name).split()).replace("²", "2").replace("³", "3"), unit) for name, unit in names]


@cache
def scale_words(language: str | None = None) -> dict[str, int]:
    """A billion is a million million in French and German, and only a Turkish bin is a thousand."""
    words = {word: size for size, spellings in _OTHER_SCALES.items() for word in spellings.split()}
    for locale in _LOCALES:
        words = _scales_in(locale) | words
    del words["bin"]
    return words | (_scales_in(language) if language else {})


def _scales_in(locale: str) -> dict[str, int]:
    formats = Locale.parse(locale).compact_decimal_formats["long"]
    patterns = [(each.pattern, int(size)) for plural in formats.values() for size, each in plural.items()]
    words = {
        in_ascii(pattern).strip("0 \xa0\u202f").casefold(): size
        for pattern, size in patterns
        if pattern.count("0") == 1
    }
    # "mil millones" is read as two words, and so is 万亿.
    return {word: size for word, size in words.items() if len(word.split()) == 1 and word != "万亿"}
