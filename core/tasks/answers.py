"""Whether a reply gives the expected answer.

A reply is correct only if it settles on that answer. One that names it among others, or whose choice these rules can't
tell, is unclear. docs/eval.md has the rules in words, and tests/core/tasks/task_replies.toml has cases.

A *candidate* is a possible answer: a number, a choice's letter, or a *label*, which is an answer in words. Judging
finds each *mention* of a candidate (mentions.py), reads the reply's *stance* on it (stance.py), and picks the mention
that the reply chose. `_settle` turns that choice into the verdict.
"""

import bisect
import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from fractions import Fraction
from typing import Literal

from mobilize.tasks import mentions, stance
from mobilize.tasks.mentions import NUMBER, Mention, plain
from mobilize.tasks.stance import Stance, after, before, pattern

Verdict = Literal["correct", "wrong", "unclear"]
Read = list[tuple[Mention, Stance]]  # a reply's mentions in order, each with its stance

SCORING = 2  # the version of these rules. Accuracies are comparable only within one version.
RIGHT = "the expected answer"  # the `Mention.value` of every accepted answer
YES = {"yes", "true", "是", "是的", "对"}
NO = {"no", "false", "否", "不是", "错"}
EVERYDAY = ("no", "是", "否", "不是", "对", "错")  # in the middle of a phrase, these are no answer

_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_SENTENCE_END = re.compile(r"[.!?](?!\S)|\n")
_OPERAND_BEFORE = pattern(r"(?:[+×÷*/]|[\d)] ?[-x]|\b(?:than|plus|minus|times|out of)) ?\(?\Z")
_OPERAND_AFTER = pattern(r"%?\)?(?: [a-z]{1,12})? ?(?:[+×÷*=]|[-x/] ?\(?[$\d]|(?:plus|minus|times) [$\d])")
_RESULT = pattern(r"(?:[=≈]|\b(?:equals|so)|等于) ?\$?\Z")
_VALUE = pattern(
    r"(?:\b(?:is|are|was|were|be|ha(?:s|ve)|total(?: of)?|costs?|pays?|makes?|gets?)|[:是为共有剩])"
    r" ?(?:about |exactly |approximately |only )?\Z"
)
_CONCLUDES = pattern(r"\b(?:so|therefore|thus|hence)\b|所以|因此")
_ASKS_FOR = pattern(r"\bhow many (\w{1,30})|\b(?:which|what) (?!is\b|are\b|was\b)(\w{1,30})")
_ASIDE = re.compile(r"(?<=\S) ?\([^()\n]{1,80}\)")
_LABELLED = re.compile(r"[.):、] ?\S")
_ITEM = r"(?:[^\W_][\w'-]{0,19}(?: [\w'-]{1,20})?)"
_THREE_ITEMS = re.compile(
    rf"(?:^|(?<=[:.] ))(?:{_ITEM}(?:[,;、|\n] ?| ?/ ?|\. )){{2,30}}(?:and )?{_ITEM}(?=\.|$)", re.M
)
_NAME_AFTER = re.compile(r" and (?!I\b)[A-Z]")
_NAME_BEFORE = re.compile(r"\b[A-Z]\w{1,20} and \Z")
_OPENS_WITH_A_NAME = re.compile(
    r"(?:[^.!?\n]{1,80} is |It's )(?P<name>[A-Z][\w'-]{1,30}(?: [A-Z][\w'-]{1,30}){0,2})[.!]"
)
_GOES_ON = re.compile(r" ?(?!(?:or|and|because|it|they|the|i|he|she|we|you|there)\b)\w")
_STATEMENT = re.compile(r"(?:\banswer is|\banswer:|答案[是为:])[^.\n]{1,80}(?:\.|\Z)")


class Labels:
    """The answers of all the tasks in a file, which are what a reply might choose in place of the right one."""

    def __init__(self, answers: Iterable[Sequence[str]] = ()) -> None:
        self.rows = Counter(frozenset(map(_label, row)) for row in answers)

    def others(self, own: set[str]) -> set[str]:
        """Returns the labels of other tasks, less any that a task accepts beside one of `own`, as its synonym."""
        spellings = own.union(*(row for row in self.rows if row & own))
        return {label for row in self.rows for label in row if re.search(r"[^\W\d]\w|[^\x00-\x7f]", label)} - spellings

    def classes(self) -> set[str]:
        """Returns the labels that several tasks share, as in a file that sorts texts into classes."""
        counts = Counter(label for row in self.rows.elements() for label in row)
        return {label for label, count in counts.items() if count > 1}


def verdict(reply: str, answers: Sequence[str], question: str, labels: Labels) -> Verdict:
    """Judge a reply against a task's answers, any of which will do.

    `question` is all that the model was shown. It tells what a reply only repeats, and what the options are.
    """
    reply, question = _boxed(plain(reply)), plain(question)
    numbers, letters, words = set(), set(), set()
    for answer in (_boxed(plain(answer)) or answer for answer in answers):
        if number := re.fullmatch(rf"({NUMBER}) ?%?\.?", answer):
            numbers.add(mentions.value_of(number[1]))
        elif letter := re.fullmatch(r"\(?([A-Ha-h])[.)]?", answer):
            letters.add(letter[1].upper())
        else:
            words.add(_label(answer))
    found = [
        numbers and _judge_number(reply, numbers, question),
        letters and _judge_choice(reply, letters, question),
        words and _judge_words(reply, words, question.casefold(), labels),
    ]
    return "correct" if "correct" in found else "unclear" if "unclear" in found else "wrong"


def _label(answer: str) -> str:
    return (_boxed(plain(answer)) or answer).replace("\n", " ").casefold()


def _boxed(text: str) -> str:
    """Returns what the last \\boxed{...} and any boxes listed with it hold, or the whole text if it has no box."""
    boxes = [Mention(*box.span(), box[1].strip()) for box in _BOXED.finditer(text) if box[1].strip()]
    if not boxes:
        return text
    *_, last = stance.lists(text.replace("\n", "."), boxes)
    return " or ".join(str(box.value) for box in last)


def _read(text: str, found: Sequence[Mention], right: Iterable[Hashable], question: str) -> Read:
    """Pairs each mention with its stance. All right values become `RIGHT`, so that naming several is no hedge."""
    accepted = set(right)
    found = [mention._replace(value=RIGHT) if mention.value in accepted else mention for mention in found]
    if len({mention.value for mention in found}) > 1 and _has_no_other_words(text, found):
        return [(mention, "listed") for mention in found]
    return list(zip(found, stance.stances(text, found, question), strict=True))


def _has_no_other_words(text: str, found: Sequence[Mention]) -> bool:
    edges = [0, *(edge for mention in found for edge in (mention.start, mention.end)), len(text)]
    return not any(re.search(r"[\w=≠]", text[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True))


def _with_listed(read: Read, listed: Iterable[Mention]) -> Read:
    """Returns `read` with the stance of the `listed` mentions changed from "given" to "listed"."""
    starts = {mention.start for mention in listed}
    return [(mention, "listed" if how == "given" and mention.start in starts else how) for mention, how in read]


def _given(read: Read) -> list[Mention]:
    return [mention for mention, how in read if how == "given"]


def _only(found: Sequence[Mention]) -> Mention | None:
    """The last mention, if all are of one candidate."""
    return found[-1] if len({mention.value for mention in found}) == 1 else None


def _outright(text: str, read: Read) -> Mention | None:
    """The last candidate that the reply calls its answer, or else the one that it opens with."""
    if stated := [(mention, how) for mention, how in read if stance.is_stated(text, mention) and how != "denied"]:
        last = stated[-1][0]
        others = [mention for mention, _ in stated if mention.value != last.value]
        return None if others and not stance.is_corrected(text, others[-1], last) else last
    return next((mention for mention in _given(read[:1]) if stance.is_opening(text, mention)), None)


def _settle(read: Read, chosen: Mention | None, firmly: bool = True) -> Verdict:
    """Returns the verdict on a reply that chose `chosen`. Without `firmly`, `chosen` is only its likeliest choice."""
    right = [(mention, how) for mention, how in read if mention.value == RIGHT]
    if all(how == "denied" for _, how in right):
        return "wrong"
    if chosen is None or (chosen, "given") not in read:
        return "unclear"
    if chosen.value != RIGHT:
        return "wrong" if firmly else "unclear"
    return "unclear" if any(how == "denied" and mention.start > chosen.start for mention, how in right) else "correct"


def _judge_number(reply: str, right: set[Fraction], question: str) -> Verdict:
    """Judges a reply whose answer is a number. Operands don't count, and nor do dates or a list's numbering."""
    years = any(value.denominator == 1 and int(value) in mentions.YEARS for value in right)
    asked = {each.value for each in (*mentions.numbers(question, years), *mentions.spelled_numbers(question.lower()))}
    found = mentions.numbers(reply, years)
    # Numbers in words count only if the digits give nothing new. `lower` must not move the mentions' offsets.
    if all(mention.value in asked - right for mention in found) and len(reply.lower()) == len(reply):
        found = sorted([*found, *mentions.spelled_numbers(reply.lower())], key=lambda mention: mention.start)
    if not found:  # a day or an hour may be what was asked for
        return "unclear" if right & {Fraction(digits) for digits in re.findall("[0-9]{1,40}", reply)} else "wrong"
    text = mentions.without_numbering(reply)
    working = {mention for mention in found if _is_operand(text, mention)}
    read = _read(text, [mention for mention in found if mention not in working], right, question)
    if not read:
        return "unclear" if any(mention.value in right for mention in working) else "wrong"
    # An expected number that the question has too may be only repeated, like the question's other numbers.
    asked = asked | {RIGHT} if asked & right else asked
    concluded, firmly = _conclusion(text, read, asked, question)
    outright = _outright(text, read)
    if outright and concluded and concluded.start > outright.start and firmly and concluded.value != outright.value:
        return _settle(read, None)  # it gives one number, and then works out another
    return _settle(read, outright) if outright else _settle(read, concluded, firmly)


def _is_operand(text: str, mention: Mention) -> bool:
    return bool(_OPERAND_BEFORE.search(before(text, mention)) or _OPERAND_AFTER.match(after(text, mention)))


def _conclusion(text: str, read: Read, asked: set[Hashable], question: str) -> tuple[Mention | None, bool]:
    """Picks a number from the last sentence that concludes or has a new one. Also says if it is plainly a result."""
    ends = [0, *(end.end() for end in _SENTENCE_END.finditer(text))]
    asides = {at for aside in _ASIDE.finditer(text) for at in range(*aside.span())}
    found = [mention for mention, how in read if how != "denied"]
    found = [mention for mention in found if mention.start not in asides] or found
    repeated = asked - {mention.value for mention in found if _RESULT.search(before(text, mention))}
    fallback = None
    for index, group in itertools.groupby(reversed(found), lambda mention: bisect.bisect(ends, mention.start)):
        sentence = list(group)[::-1]
        concludes = [word.start() for word in _CONCLUDES.finditer(text, ends[index - 1], sentence[-1].start)]
        sentence = [mention for mention in sentence if not concludes or mention.start > concludes[-1]]
        new = [mention for mention in sentence if mention.value not in repeated]
        if new or concludes:
            chosen = _pick(text, new or sentence, question)
            return chosen, bool(chosen and (_RESULT.search(before(text, chosen)) or (concludes and _only(sentence))))
        fallback = fallback or sentence
    return _pick(text, fallback or [], question), False


def _pick(text: str, sentence: Sequence[Mention], question: str) -> Mention | None:
    """Picks a sentence's last result, or else its only number, its only number of the asked kind, or its only value.

    A *result* follows `=`, and a *value* follows a word such as `is`.
    """
    results = [mention for mention in sentence if _RESULT.search(before(text, mention))]
    values = [mention for mention in sentence if _VALUE.search(before(text, mention))]
    if results:
        return _only([results[-1], *(mention for mention in values if mention.start > results[-1].start)])
    return _only(sentence) or _only(_of_the_kind(text, sentence, question)) or _only(values)


def _of_the_kind(text: str, sentence: Sequence[Mention], question: str) -> list[Mention]:
    """The numbers of the kind that a question asks for: `12 bulbs` for `how many bulbs`, `gate 42` for `which gate`."""
    *_, (counted, named) = [("", ""), *_ASKS_FOR.findall(question.lower())]
    if named == "year":
        return [mention for mention in sentence if re.fullmatch(r"\d{4}", text[mention.start : mention.end])]
    if counted:
        return [mention for mention in sentence if after(text, mention).lower().startswith(f" {counted}")]
    return [mention for mention in sentence if named and before(text, mention).lower().endswith(f" {named} ")]


def _judge_choice(reply: str, right: set[str], question: str) -> Verdict:
    """Judges a reply to a multiple-choice question, by its letters or, if it has none, by the options' texts."""
    text = mentions.without_numbering(reply)
    options = mentions.options(question)
    if not (found := mentions.letters(text)):
        text = text.casefold()
        if not (found := mentions.phrases(text, options)):
            return "unclear"
    read = _read(text, found, right, question)
    if any(_names_another_option(text, mention, options) for mention in found[:1] + found[-1:]):
        return "unclear"
    # A reply that goes through the options, as in `A. Venus B. Mars`, doesn't choose one by naming it.
    labelled = [m for m in _given(read) if _LABELLED.match(after(text, m)) and not stance.is_stated(text, m)]
    if not _only(labelled):
        read = _with_listed(read, labelled)
    affirmed = [m for m in _given(read) if re.match(r"\)? ?(?:is (?:the )?(?:correct|right)|正确)", after(text, m))]
    undenied = [mention for mention, how in read if how != "denied"]
    return _settle(read, _outright(text, read) or _only(affirmed) or _only(undenied))


def _names_another_option(text: str, letter: Mention, options: dict[str, str]) -> bool:
    """Whether a letter is followed by the words of another letter's option."""
    follows = re.match(r"[.):、] ?([^\n.]*)", after(text, letter))
    return follows is not None and options.get(follows[1].casefold(), letter.value) != letter.value


def _judge_words(reply: str, right: set[str], question: str, labels: Labels) -> Verdict:
    """Judges a reply whose answer is a label, which the reply must give without a rival (see `_rivals`)."""
    cased = mentions.without_numbering(reply)
    for same, opposite in ((YES, NO), (NO, YES)):
        if right & same:
            return _judge_yes_or_no(cased.casefold(), right | same, opposite, question)
    text = cased.casefold()
    others = labels.others(right)
    rivals = _rivals(right, others, question, labels.classes())
    # Any other task's answer can show that the reply is a list, unless it is a part of this task.
    known = {label for label in others if label not in question and not any(answer in label for answer in right)}
    found = mentions.phrases(text, _named(right, known | rivals))
    listed = [each for group in stance.lists(text, found) if stance.has_alternative(text, group) for each in group]
    listed += [*stance.items(text, found), *(_among_unknown(cased, found) if len(cased) == len(text) else ())]
    read = _with_listed(_read(text, found, [RIGHT], question), listed)
    read = [(m, how) for m, how in read if m.value == RIGHT or m.value in rivals or stance.is_stated(text, m)]
    for statement in list(_STATEMENT.finditer(text))[-1:]:
        if not any(statement.start() < mention.start < statement.end() for mention, _ in read):
            return _settle(read, None)  # the reply calls something else its answer
    if (named := _OPENS_WITH_A_NAME.match(cased)) and _is_another_answer(named, found, question):
        return _settle(read, _outright(text, read))
    # What follows a list often explains its items, and so chooses none of them.
    before_lists = _given(list(itertools.takewhile(lambda each: each[1] != "listed", read)))
    return _settle(read, _outright(text, read) or (_only(_given(read)) if before_lists else None))


def _is_another_answer(sentence: re.Match[str], found: Sequence[Mention], question: str) -> bool:
    """Whether a first sentence such as `It is Sydney.` gives a name that is neither expected nor the question's."""
    has_it = any(mention.value == RIGHT and mention.start < sentence.end() for mention in found)
    return not has_it and sentence["name"].casefold() not in question


def _judge_yes_or_no(text: str, right: set[str], opposites: set[str], question: str) -> Verdict:
    """Judges a reply to a yes-or-no question. A reply with neither word, such as `Penguins swim`, is unclear."""
    found = mentions.phrases(text, _named(right, opposites))
    found = [m for m in found if text[m.start : m.end] not in EVERYDAY or not _GOES_ON.match(after(text, m))]
    if not (read := _read(text, found, [RIGHT], question)):
        return "unclear"
    stated = [mention for mention in _given(read) if stance.is_stated(text, mention)]
    return _settle(read, stated[-1] if stated else _only(_given(read)))


def _named(right: set[str], others: set[str]) -> dict[str, str]:
    """Maps each phrase to its `Mention.value`: `RIGHT` for a right answer, and the phrase itself for any other."""
    return {label: label for label in others} | dict.fromkeys(right, RIGHT)


def _rivals(right: set[str], others: set[str], question: str, classes: set[str]) -> set[str]:
    """Returns the labels that compete with the right one: the file's other classes, and the question's other options.

    Other answers are no rivals, since `Lisbon is the capital of Portugal` is right whichever of the two was asked for.
    """
    text = mentions.without_numbering(question)
    found = mentions.phrases(text, _named(right, others))
    groups = ({mention.value for mention in group} for group in stance.lists(text, found))
    offered = others & set().union(*(group for group in groups if RIGHT in group))
    named = {mention.value for mention in found}
    return offered | {label for label in others & classes if right & classes and (RIGHT in named or label not in named)}


def _among_unknown(cased: str, found: Sequence[Mention]) -> Iterable[Mention]:
    """Yields the mentions listed beside words that no task has: among three or more bare items, or in two names."""
    inside = {at: span for span in (each.span() for each in _THREE_ITEMS.finditer(cased)) for at in range(*span)}
    for group in stance.lists(cased, found):
        start, end = group[0].start, group[-1].end
        is_name = cased[start].isupper()
        paired = is_name and (_NAME_AFTER.match(cased, end) or _NAME_BEFORE.search(before(cased, group[0])))
        if paired or inside.get(start, (start, end)) != (start, end):
            yield from group
