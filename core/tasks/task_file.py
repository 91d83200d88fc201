"""Reading a file of tasks. A row with an unused key that could be a part of its question is refused."""

import math
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BeforeValidator, Field, StringConstraints, model_validator

from mobilize.base.data_files import Entry, lower_keys, read_rows
from mobilize.chat.messages import Message, read_history
from mobilize.errors import BadInputError
from mobilize.progress import SILENT, Progress

Text = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]

MAX_LABEL_CHARACTERS = 64
_FOR_THE_RUN = {"think": "--think", "temperature": "--temperature", "max_tokens": "--max-tokens"}
# Keys that only describe a task in public data sets, and keys that belong to the question even if they hold one word.
_DESCRIBING = frozenset(
    "id idx index uid uuid unique_id task_id name title category subcategory subject topic domain type level "  # noqa: SIM905
    "difficulty source dataset split url license language lang tags meta metadata note notes comment solution "
    "explanation rationale".split()
)
_ASKING = frozenset(
    "a b c d e f g h choices options context passage document text input instruction hint prefix suffix history "  # noqa: SIM905
    "examples tools image audio stop seed top_p top_k max_new_tokens enable_thinking response_format".split()
)


def _answers(value: Any) -> list[Any]:
    """Returns a row's answers as a list of texts. GSM8K puts its answer after a worked solution and `####`."""

    def text(answer: Any) -> Any:
        if isinstance(answer, float) and not math.isfinite(answer):
            return None  # pandas writes NaN for an empty cell
        if isinstance(answer, int | float):
            return str(answer).lower() if isinstance(answer, bool) else f"{Decimal(str(answer)):f}"
        return answer.rpartition("####")[2] if isinstance(answer, str) else answer

    return [text(answer) for answer in (value if isinstance(value, list) else [value])]


class Task(Entry, extra="allow"):
    version: Literal[1] = 1
    system: str = Field("", validation_alias=AliasChoices("system", "system_prompt"))
    messages: list[Annotated[dict[str, Any], BeforeValidator(lower_keys)]] = Field(default_factory=list)
    prompt: Text | None = Field(None, validation_alias=AliasChoices("prompt", "question"))
    answer: Annotated[list[Text], BeforeValidator(_answers)] = Field(
        min_length=1, validation_alias=AliasChoices("answer", "expected")
    )

    @property
    def chat(self) -> list[Message]:
        """The messages that the model gets. The last is the question."""
        system = [{"role": "system", "content": self.system}] if self.system.strip() else []
        return read_history([*system, *self.messages, *filter(None, [self.prompt])])

    @property
    def shown(self) -> str:
        """All the text that the model is shown."""
        contents = (message.get("content") for message in self.chat)
        parts = (part for content in contents for part in (content if isinstance(content, list) else [content]))
        texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
        return "\n".join(text for text in texts if isinstance(text, str))

    @property
    def unknown(self) -> dict[str, Any]:
        """The keys that aren't used and that have a value, without those that are known only to describe a task."""
        extra = {key: value for key, value in (self.model_extra or {}).items() if value not in ("", [], {})}
        if isinstance(extra.get("question"), str) and extra["question"].strip() in (self.prompt or ""):
            del extra["question"]  # the prompt was made from it
        if [str(answer).strip() for answer in _answers(extra.get("expected"))] == self.answer:
            del extra["expected"]
        return {key: value for key, value in extra.items() if key not in _DESCRIBING and not key.startswith("_")}

    @model_validator(mode="after")
    def _is_asked_whole(self) -> Self:
        for key, value in self.unknown.items():
            if key in _FOR_THE_RUN:
                raise ValueError(f"`{key}` can't be set for one task. Remove it, and give {_FOR_THE_RUN[key]}")
            if key in ("question", "expected", "system_prompt"):
                raise ValueError(f"`{key}` is another name for a key that this task has too. Keep one")
            if key in _ASKING or not _is_label(value):
                raise ValueError(
                    f"the model would never see `{key}`. If it is a part of the question, put it in `prompt`, "
                    f"`system` or `messages`. If not, remove it or rename it `_{key}`"
                )
        try:
            roles = [message["role"] for message in self.chat]
        except BadInputError as error:
            raise ValueError(str(error)) from error
        if not (self.prompt or self.messages):
            raise ValueError("`prompt` is missing. Add it, or `messages`")
        if roles[-1] not in ("user", "tool"):
            raise ValueError(f"the last of `messages` has the role `{roles[-1]}`. End with the user's question")
        if roles[:2] == ["system", "system"] and self.system.strip():
            raise ValueError("`system` and `messages` both have a system message. Keep one")
        return self


def _is_label(value: Any) -> bool:
    """Whether a value is a number or one word, such as an id, and so unlikely to be a part of the question."""
    text = str(value)
    is_word = text.isascii() and len(text.split()) <= 1  # Chinese has no spaces, so it may be a whole sentence
    return is_word and len(text) <= MAX_LABEL_CHARACTERS and not isinstance(value, list | dict)


def read_tasks(path: Path, progress: Progress = SILENT) -> dict[int, Task]:
    """Reads a JSON Lines file of tasks, keyed by line number."""
    tasks = dict(read_rows(path, Task))
    if labels := sorted({key for task in tasks.values() for key in task.unknown}):
        progress.note(f"{path} has keys that the model doesn't see: {', '.join(labels[:20])}.")
    return tasks
