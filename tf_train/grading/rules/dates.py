"""Dates and times of day, in their usual spellings. As mathematics, 2024-05-03 and 2024-03-05 are one number."""

import datetime
import re

_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_MONTH = "(?:" + "|".join([*_MONTHS, *(name[:3] for name in _MONTHS), "sept"]) + r")\b\.?"
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?\.?,? "
_DAY = r"\d{1,2}(?:st|nd|rd|th)?"
_DATE = "|".join(
    [
        r"\d{4}(?:-\d\d?-|/\d\d?/|\.\d\d\.(?=\d\d))\d\d?",
        r"\d\d?(?:-\d\d?-|/\d\d?/|\.\d\d?\.)\d{4}",
        r"\d{4}\u5e74\d\d?\u6708\d\d?\u65e5",
        rf"(?:the )?{_DAY}(?: of |\. |[ -]){_MONTH}(?:(?:, |[ -])\d{{4}})?",
        rf"{_MONTH},? \d{{4}}",
        rf"{_MONTH} (?:the )?{_DAY}(?:(?:, ?| )\d{{4}})?",
    ]
)
_TIME = r"(?:1[0-2]|0?[1-9])(?::[0-5]\d){0,2} ?[ap]\.?m\b|(?:2[0-3]|[01]?\d)(?::[0-5]\d){1,2}"
_ZONE = r"Z|[+-]\d\d:\d\d| (?:UTC|GMT)"
_START, _END = r"(?<![A-Za-z\d_/-])(?<!\d[.:])", r"(?![A-Za-z\d_]|[-/.:]\d)"

DATE = re.compile(
    rf"{_START}(?:{_WEEKDAY})?(?P<date>{_DATE})(?:(?:T|,? (?:at )?)(?P<time>{_TIME})(?P<zone>{_ZONE})?)?{_END}", re.I
)
TIME = re.compile(rf"{_START}(?:{_TIME}){_END}", re.I)
_TWELVE_HOURS = re.compile(r"(?:[1-9]|1[0-2])(?::\d\d)+")
_HALF = re.compile(r" ?([ap])\.?m", re.I)


def date_form(text: str) -> str | None:
    """In ISO's spelling. 03/05/2024 may be in March or in May, so it keeps its order and equals neither."""
    if not (found := DATE.fullmatch(text)) or not (day := _day(found["date"].lower())):
        return None
    if not found["time"]:
        return day
    zone = (found["zone"] or "").strip().upper()
    return f"{day} {time_form(found['time'])}{'Z' if zone in ('UTC', 'GMT', '+00:00') else zone}"


def same_date(said: str, meant: str) -> bool:
    """A reference that has no year leaves it open."""
    one, other = date_form(said), date_form(meant)
    return bool(one and other) and (one == other or str(other) == f"-{str(one)[4:]}")


def time_form(text: str) -> str | None:
    """On the 24-hour clock."""
    if not TIME.fullmatch(text):
        return None
    hour, minute, second = [*map(int, re.findall(r"\d+", text)), 0, 0][:3]
    if half := _HALF.search(text):
        hour = hour % 12 + (12 if half[1].lower() == "p" else 0)
    return f"{hour}:{minute:02}:{second:02}" if second else f"{hour}:{minute:02}"


def same_time(said: str, meant: str) -> bool:
    """4:30 leaves open which half of the day it is, as a number may leave out its unit. 04:30 does not."""
    one, other = time_form(said), time_form(meant)
    if one is None or one == other:
        return one is not None
    pairs = (said, meant), (meant, said)
    return any(_TWELVE_HOURS.fullmatch(bare) and time_form(bare) == _on_the_dial(full) for bare, full in pairs)


def could_be_a_ratio(text: str) -> bool:
    return not _HALF.search(text) and not text.startswith("0")


def _on_the_dial(text: str) -> str | None:
    digits = _HALF.sub("", text)
    return time_form(digits if ":" in digits else f"{digits}:00")


def _day(text: str) -> str | None:
    numbers = re.findall(r"\d+", text)
    year = next((int(each) for each in numbers if len(each) == 4), None)
    small = [int(each) for each in numbers if len(each) < 4]
    if name := re.search(_MONTH, text):
        month = next(number for number, each in enumerate(_MONTHS, 1) if each.startswith(name[0][:3]))
        return _iso(year, month, small[0]) if small else f"{year}-{month:02}"
    if len(numbers[0]) == 4:
        return _iso(year, small[0], small[1])
    readings = {_iso(year, small[0], small[1]), _iso(year, small[1], small[0])} - {None}
    return f"{small[0]}/{small[1]}/{year}" if len(readings) == 2 else next(iter(readings), None)


def _iso(year: int | None, month: int, day: int) -> str | None:
    try:
        spelt = datetime.date(2000 if year is None else year, month, day).isoformat()
    except ValueError:
        return None
    return f"-{spelt[4:]}" if year is None else spelt
