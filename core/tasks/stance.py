"""What a reply does with a candidate that it names: gives it, denies it, doubts it, or lists it among others.

The rules read English and Chinese, and look only at the words next to the candidate.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Literal

from mobilize.tasks.mentions import Mention

Stance = Literal["given", "denied", "doubted", "listed"]

REACH = 80  # characters on each side of a mention


def pattern(text: str) -> re.Pattern[str]:
    """Compiles a pattern that ignores case. It is in ASCII mode, so that a Chinese character ends an English word."""
    return re.compile(text, re.IGNORECASE | re.ASCII)


_WRAP = r"""[ "'“”‘()\[\]{}$*_]{0,4}"""
_CLAUSE_END = pattern(
    r"[,;:!?\n—=•]|\.(?!\d)| - |\b(?:(?<!anything )but|and|so|because|since|as(?! an? )"
    r"|therefore|thus|however|although|while)\b"
    r"|而是|而应|但|所以|因此|因为"
)
_NEGATION = pattern(
    r"(?:\b(?:not|cannot|never|neither|nor|no|non|without|except|unlike|unlikely|hardly|(?:rather|other) than"
    r"|instead of|(?:wrong|incorrect) (?:answer|option|choice)s?|rules? out|nothing|anything but)\b|n't\b)"
    r"(?! (?:only|just|doubt|surprisingly)\b)(?<!none other than)"
    r"|≠|不(?![仅但过错同少久])|(?<!除)非(?![常洲])|没有?|无(?![疑论])|未(?!来)|排除"
)
# What may stand between a negation and the thing that it denies
_FILLER = pattern(
    r"(?:[ \"'“”(-]|\b(?:an?|the|any|to|be|been|is|it|it's|this|that|in|of|as|for|about|really|very|actually|quite"
    r"|exactly|think|believe|say|want|need|asking|requesting|considered|classified|related|equal|option|choice|answer"
    r"|do|with)\b|[是属于算会能为在要太很够应该选一个项需等]){0,24}"
)
_DOUBT = pattern(r"\b(?:whether|either|between)\b|\b(?:sure|know|tell|say|unclear|unsure) if\b|是否|是不是|还是\Z")
_ASKS = pattern(r"[^.!\n,;:]{0,30}\?|还是")
_CALLED_WRONG = pattern(
    rf"{_WRAP}(?:[):] ?[^.,\n:]{{1,30}}? ?)??(?:(?:is|are|was|would be|[:(-]) ?(?:also )?"
    r"(?:wrong|incorrect|not (?:correct|right|the (?:correct |right )?answer))\b|选?项?是?(?:错|不对|不正确))"
    rf"|{_WRAP}(?:[?:]| -) ?(?:no|false|不是?|否) ?(?:[.,!}}\n]|$)"
)
_SAID_NOT_TO = pattern(
    rf"{_WRAP}(?:(?:is|are|was|does|do|can|would) ?(?:not|n't|'t)\b(?! (?:only|just)\b)|并?不是|并非)"
)
# Such a word soon after a mention leaves in doubt whether the reply gives it.
_SPOKEN_AGAINST = pattern(
    rf"{_WRAP}:?{_WRAP}"
    rf"(?:(?!(?:and|but|so|as|because|since|that|which|who|it|they|s?he|we|i|you|there)\b)\w{{1,20}} ){{0,3}}"
    r"(?:wrong|incorrect|false|ruled out|excluded|never|no longer|not(?! only| just)|\w{2,6}n't)\b"
)
# The part of a question that asks to pick something, as `which number is not prime` does
_PICKS = pattern(r"(?:\b(?:which|what|who|name|pick|choose|select)\b|[^.!?\n,:]{0,20}哪)[^.!?\n:]{0,200}")
_LEAD_IN = r"(?:(?:an?|the|option|maybe|perhaps|possibly|probably|also|it is|it's|(?:it )?(?:could|might|may) be) )"
_OR = r"(?:\bor\b|或者是?|或许是?|或是?|还是|也可能是)"
_JOINED = pattern(rf"(?! \()%?{_WRAP}(?:[,;/|、\n•-]|\b(?:and|nor)\b|{_OR}|[和与及]| ){{1,8}}{_LEAD_IN}{{0,2}}{_WRAP}")
_OR_AFTER = pattern(rf"%?{_WRAP}(?:,? ?{_OR}| ?/ ?[a-z])")
_OR_BEFORE = pattern(rf"(?:{_OR}|[a-z] ?/) ?{_LEAD_IN}{{0,2}}{_WRAP}\Z")
_GUESS = pattern(r"\b(?:maybe|perhaps|possibly|(?:could|might|may) (?:also )?be)\b|可能|也许|或许")
_BULLET = pattern(r"(?:•|(?<![^\n])[-*] |(?<!\S)\(?[a-h][.)] )")
_ITEM_START = pattern(rf"{_BULLET.pattern} {{0,4}}{_WRAP}\Z")
_STATED = pattern(
    r"(?:\b(?:answer|choice|option|category|label|class|classification|intent|sentiment|verdict)"
    r"(?: (?:to|of|for) [^.\n,:]{1,40})?(?: is| would be| should be| ?[:=])|\bclassif(?:y|ied)(?: \w{1,12}){0,2} as"
    rf"|\bI (?:choose|pick)|####|答案[是为:]?|[应故]选择?|类别[是为:])"
    rf"[:\n]{{0,2}}{_WRAP}\n?(?:option |an? |the )?{_WRAP}\Z"
)
_CORRECTION = pattern(
    r"\b(?:no|not|wait|actually|sorry|but|however|so|therefore|final|correct)\b|不对|但|所以|最终|正确"
)
_ALONE = pattern(rf"%?{_WRAP}(?:[.,:;!\n)、]|- |$)")


def before(text: str, mention: Mention) -> str:
    return text[max(0, mention.start - REACH) : mention.start]


def after(text: str, mention: Mention) -> str:
    return text[mention.end : mention.end + REACH]


def stances(text: str, mentions: Sequence[Mention], question: str) -> list[Stance]:
    """Returns a stance for each mention. The mentions of one list share a denial, as in `not A or B`."""
    asked = {negation[0].lower() for each in _PICKS.findall(question) for negation in _NEGATION.finditer(each)}
    guessed = {mention.value for mention in mentions if _GUESS.search(_clause(text, mention))}
    found: list[Stance] = []
    for group in lists(text, mentions):
        own = [_stance(text, mention, asked) for mention in group]
        two_clauses = own[1:] == ["denied"] and text[group[0].end] in ",;\n"  # as in `B, A is wrong`
        if len({mention.value for mention in group}) > 1 and not two_clauses:
            own = ["denied" if "denied" in (own[0], each) else "listed" for each in own]
        elif "denied" not in own and len(guessed) > 1 and group[0].value in guessed:
            own = ["listed"] * len(group)
        found += own
    return found


def lists(text: str, mentions: Sequence[Mention]) -> Iterator[list[Mention]]:
    """Groups the mentions into runs that are joined only by commas, bullets, `and`, `or` and the like."""
    group = list(mentions[:1])
    for last, mention in itertools.pairwise(mentions):
        if not _JOINED.fullmatch(text, last.end, mention.start):
            yield group
            group = []
        group.append(mention)
    if group:
        yield group


def _clause(text: str, mention: Mention) -> str:
    """Returns the text from the start of a mention's clause up to the mention."""
    return _CLAUSE_END.split(before(text, mention))[-1]


def _stance(text: str, mention: Mention, asked: set[str]) -> Stance:
    """Reads one mention's stance. Repeating a negation that was `asked`, as in `9 is not prime`, is no denial."""
    clause, rest = _clause(text, mention), after(text, mention)
    negations = list(_NEGATION.finditer(clause))
    if _CALLED_WRONG.match(rest) or (_SAID_NOT_TO.match(rest) and not asked):
        return "denied"
    if _DOUBT.search(clause) or _ASKS.match(rest) or (_SPOKEN_AGAINST.match(rest) and not asked):
        return "doubted"
    if negations and _FILLER.fullmatch(clause, negations[-1].end()):
        return "doubted" if negations[1:] and negations[-1][0].lower() != "nor" else "denied"
    return "doubted" if any(negation[0].lower() not in asked for negation in negations) else "given"


def has_alternative(text: str, group: Sequence[Mention]) -> bool:
    """Whether an `or` or a slash joins a run of mentions to something else, known or not."""
    return bool(_OR_AFTER.match(after(text, group[-1])) or _OR_BEFORE.search(before(text, group[0])))


def items(text: str, mentions: Sequence[Mention]) -> list[Mention]:
    """The mentions that begin an item of a list which has other items too: after a bullet, or before a colon."""
    heads = [mention for mention in mentions if _ITEM_START.search(before(text, mention))]
    alike = len({mention.value for mention in heads}) == 1 and len(heads) == len(_BULLET.findall(text))
    titles = [mention for mention in mentions if after(text, mention).startswith(":")]
    return ([] if alike else heads) + (titles if len({mention.value for mention in titles}) > 1 else [])


def is_corrected(text: str, earlier: Mention, later: Mention) -> bool:
    """Whether the reply takes something back between two mentions, or calls the later one final."""
    return _CORRECTION.search(text, earlier.end, later.start) is not None


def is_stated(text: str, mention: Mention) -> bool:
    """Whether words such as `the answer is` come before a mention."""
    return _STATED.search(before(text, mention)) is not None


def is_opening(text: str, mention: Mention) -> bool:
    """Whether the reply begins with a mention that stands alone, and isn't the start of a sentence."""
    first = mention.start < REACH and not re.search(r"\w", text[: mention.start])
    return first and _ALONE.match(after(text, mention)) is not None
