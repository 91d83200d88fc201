"""The places where a reply names a candidate answer: a number, a choice's letter or a label.

Every pattern here and in `stance.py` has a bounded length, or begins only once in a run of like characters, so the
time is linear in a reply's length.
"""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from fractions import Fraction
from typing import NamedTuple

NUMBER = (
    r"(?:(?<![0-9A-Za-z)])-)?[$€£¥]?"
    r"(?:[0-9]{1,3}(?:,[0-9]{3}){1,9}(?![0-9])|[0-9]{1,40}|(?<![0-9A-Za-z.])(?=\.[0-9]))"
    r"(?:\.[0-9]{1,40}|/[1-9][0-9]{0,8})?"
)
YEARS = range(1000, 2200)

# Chinese has no spaces, so only Latin letters and digits mark a word as going on.
_LETTER = "[0-9A-Za-z\u00c0-\u024f]"
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_MARKUP = re.compile(r"\*\*+|__+|`+|\\[()\[\]]|\\(?:text|mathbf|textbf)(?=\{)|\\(?=[$%])")
_MINUS = re.compile(r"(?<![\w)])(?:\u2013|[Nn]egative )(?=[$€£¥]?\d)")
_SCALES = {"k": 10**3, "thousand": 10**3, "千": 10**3, "万": 10**4, "million": 10**6, "亿": 10**8, "billion": 10**9}
_SCALED = re.compile(rf"({NUMBER})(?:(?: (?=\w\w))?({'|'.join(_SCALES)})(?![A-Za-z克米瓦]))?")
_SAME = {"\u2212": "-", "\u2019": "'", "{,}": ",", "。": ". ", "\\times": "×", "\\cdot": "×", "\\div": "÷"}

_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\b"
_DAY = r"(?<![\d.,$])\d\d?(?:st|nd|rd|th)?\b"
_DATE = re.compile(
    rf"{_DAY} (?:of )?{_MONTH}(?:,? \d{{4}}\b)?|\b{_MONTH} (?:{_DAY}(?:,? \d{{4}}\b)?|\d{{4}}\b)"
    r"|(?<!\d)(?:\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?:\d\d(?::\d\d)?)(?!\d)"
    r"|(?<=\bin )(?:19|20)\d\d\b|(?<=\bon the )\d\d?(?:st|nd|rd|th)\b"
    r"|(?<!\d)(?:\d{4}年\d\d?月(?:\d\d?[日号])?|\d\d?月\d\d?[日号])"
)
_NUMBERING = re.compile(r"(?<![^\s:])\(?(\d\d?)[.)、](?= ?[^\s\d]| \S)")
_STEP = re.compile(r"(?i:\bstep) \d\d?\b|第\d\d?步|\^\{?\d|(?<=[A-Za-z])\d{1,9}")  # and powers, and names such as CO2

_UNITS = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"  # noqa: E501
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_UNITS.split())}
_WORD_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_WORD = "|".join([*_WORD_VALUES, "hundred", "thousand", "million", "billion", "dozen", "half", "thirds?", "quarters?"])
_SPELLED = re.compile(rf"\b(?:{_WORD})(?:(?:[- ]| and | and a )(?:{_WORD})){{0,9}}\b")
_PRONOUN = re.compile(r"(?<=no )one|(?<=the )one|(?<=this )one|(?<=that )one|(?<=which )one|one of\b")

_CHOICE = re.compile(
    r"(?<![A-Za-z0-9'°-])(?<![Vv]itamin )(?:[B-H]|A(?! (?!is\b|and\b|or\b|nor\b|because\b)[a-z]))(?![A-Za-z0-9'+#-])"
    r"|(?<=\()[a-h](?=\))|^[a-h](?=[.)]|$)|(?:(?<=answer is )|(?<=nswer: ))[a-h](?=[.)]|$)",
    re.MULTILINE,
)
_OPTION = re.compile(r"(?<!\S)\(?([A-H])[.):、] ?([^\n]{1,200}?)[,;.]?(?= \(?[A-H][.):、]|$)", re.MULTILINE)


class Mention(NamedTuple):
    start: int
    end: int
    value: Hashable  # equal for mentions of one candidate


def plain(text: str) -> str:
    """Normalizes a text: one form of each character, single spaces, no empty lines, and no Markdown or LaTeX markup."""
    text = unicodedata.normalize("NFKC", text)
    for old, new in _SAME.items():
        text = text.replace(old, new)
    lines = _MARKUP.sub("", _FRACTION.sub(r"\1/\2", _MINUS.sub("-", text))).splitlines()
    return "\n".join(filter(None, (" ".join(line.split()) for line in lines)))


def value_of(number: str) -> Fraction:
    return Fraction(re.sub("[,$€£¥]", "", number))


def numbers(text: str, years: bool = False) -> list[Mention]:
    """The numbers in digits, without those that number a list or a step, and without dates and times.

    With `years`, the year of a date counts too.
    """

    def blank(found: re.Match[str]) -> str:
        return " " * len(found[0])

    def blank_date(found: re.Match[str]) -> str:
        return re.sub(r"(\d{4})|.", lambda part: part[1] if part[1] and years else blank(part), found[0])

    text = _STEP.sub(blank, _DATE.sub(blank_date, without_numbering(text)))
    return [Mention(*found.span(), value_of(found[1]) * _SCALES.get(found[2], 1)) for found in _SCALED.finditer(text)]


def without_numbering(text: str) -> str:
    """The text with a bullet of equal length in place of each `1.`, `2.` and so on of a list.

    A list counts up from 1, which tells it from an answer such as `18. She sells nine eggs.`
    """
    items: list[re.Match[str]] = []
    for found in _NUMBERING.finditer(text):
        if (number := int(found[1])) == 1 or (items and number == int(items[-1][1]) + 1):
            items.append(found)
    if len(items) < 2:
        return text
    starts = {item.start() for item in items}
    return _NUMBERING.sub(lambda found: "•".ljust(len(found[0])) if found.start() in starts else found[0], text)


def spelled_numbers(text: str) -> list[Mention]:
    """Numbers in English words, in lower case. Above ninety-nine, the value is the words themselves."""

    def value(words: str) -> Hashable:
        match [_WORD_VALUES.get(word) for word in re.split("[- ]", words)]:
            case [int(whole)]:
                return Fraction(whole)
            case [int(tens), int(units)] if tens >= 20 and units < 10:
                return Fraction(tens + units)
        return words

    found = (each for each in _SPELLED.finditer(text) if not _PRONOUN.match(text, each.start()))
    return [Mention(*each.span(), value(each[0])) for each in found]


def letters(text: str) -> list[Mention]:
    """The letters from A to H that stand alone. An `A` before a noun is the article."""
    return [Mention(*found.span(), found[0].upper()) for found in _CHOICE.finditer(text)]


def options(question: str) -> dict[str, str]:
    """The text of each lettered option of a question, in lower case, with its letter."""
    return {text.casefold(): letter for letter, text in _OPTION.findall(question)}


def phrases(text: str, values: Mapping[str, Hashable]) -> list[Mention]:
    """Where the keys of `values` stand as whole words. The longest wins, so `not spam` is no mention of `spam`."""
    line = text.replace("\n", " ")
    present = sorted((phrase for phrase in values if phrase and phrase in line), key=len, reverse=True)
    found = re.finditer(_any_of(present), line) if present else ()
    return [Mention(*each.span(), values[each[0]]) for each in found]


def _any_of(words: Iterable[str]) -> str:
    def whole(word: str) -> str:
        before, after = (bool(re.match(_LETTER, letter)) for letter in (word[0], word[-1]))
        return f"(?<!{_LETTER})" * before + re.escape(word) + f"(?!{_LETTER})" * after

    return "|".join(map(whole, words))
