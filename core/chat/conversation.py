"""The calls to LiteRT-LM that a chat is made of. `mobilize.runtime` makes them here, and the runner on a device."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

from mobilize.bundle.manifest import Penalties
from mobilize.bundle.reader import Bundle, Sampler
from mobilize.chat.messages import Message
from mobilize.errors import PlatformError

TICK_S = 0.1  # how often a conversation gives control back while the model is silent
MAX_VOCABULARY = 270_000  # above the largest in use. The runtime ignores suppressed ids that a model doesn't have.
CONSTRAINT_TYPES = {"regex": 1, "json": 2}  # LiteRT-LM's numbers
CALL_CHANNEL = "mobilize.call"


class RefusedError(PlatformError):
    """LiteRT-LM returned an error, which is `reason`. The model is still loaded."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(f"{message}: {reason}")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self).removesuffix(f": {self.reason}"), self.reason)


@dataclass(frozen=True)
class ChatSetup:
    """What LiteRT-LM fixes for the life of a conversation, and passes on to its clones."""

    sampler: Sampler
    seed: int | None = None  # None is a random one
    tools: Sequence[Message] = ()
    think: bool | None = None
    template: str = ""  # replaces the bundle's template. If it is set, the runtime leaves thoughts in the cache.
    constrained: bool = False  # its replies may have a constraint
    streams_calls: bool = False  # the text between a call's markers also comes on CALL_CHANNEL, as it is written


@dataclass(frozen=True)
class Decoding:
    """The settings of one reply. A limit of 0 means no limit."""

    think: bool | None = None
    budget: int = 0
    max_tokens: int = 0
    constraint: tuple[Literal["regex", "json"], str] | None = None
    suppressed: Sequence[int] | None = None  # token ids that can't be written; replaces the bundle's own list
    forced: int | None = None  # a token that the model must write, because all others are suppressed
    penalties: Penalties = Penalties()  # noqa: RUF009


class Piece(NamedTuple):
    """A message that the runtime streamed, and its time by `Model.clock`. Empty for a tick (TICK_S) and at the end."""

    at: float
    message: Message


class Conversation(ABC):
    """One of LiteRT-LM's conversations. After a failure, which is a `RefusedError`, it can only be closed."""

    @abstractmethod
    def send(self, message: Message, decoding: Decoding) -> Iterator[Piece]:
        """Stream the reply. If it isn't read to its end, the conversation can only be closed."""

    @abstractmethod
    def token_count(self) -> int:
        """The position in the cache after the last reply."""

    @abstractmethod
    def render(self, message: Message) -> str:
        """The text that sending this message would add."""

    @abstractmethod
    def clone(self) -> Self:
        """Copies the conversation. The two share a cache until one would overwrite the other's tokens."""

    @abstractmethod
    def close(self) -> None:
        """Frees the conversation, after stopping any reply that is still running."""


class Model(ABC):
    """A loaded bundle, as LiteRT-LM offers it."""

    bundle: Bundle
    context: int | None

    @abstractmethod
    def converse(self, setup: ChatSetup, history: Sequence[Message] = ()) -> Conversation: ...

    @abstractmethod
    def tokenize_each(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens of each text, as far as its first NUL."""

    @abstractmethod
    def detokenize_each(self, lists: Sequence[Sequence[int]]) -> list[str]: ...

    @abstractmethod
    def clock(self) -> float:
        """Returns the time in seconds where the model runs. A device doesn't count time spent waiting for the host."""

    def prepare(self) -> None:  # noqa: B027
        """Makes the model ready before each use. An engine that can lose its model, as on a phone, reloads it here."""

    def tokenize(self, text: str) -> list[int]:
        return self.tokenize_each([text])[0]

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self.detokenize_each([tokens])[0]

    def exact_texts(self, texts: Sequence[str], lists: Sequence[list[int]]) -> list[str | None]:
        """Returns each text in a form that encodes to its list of tokens, or None. Decoding may drop a first space."""
        forms = [space + text for text in texts for space in (("", " ") if self.adds_space else ("",))]
        found = {tuple(ids): text for text, ids in reversed([*zip(forms, self.tokenize_each(forms), strict=True)])}
        return [found.get(tuple(tokens)) for tokens in lists]

    def tokenize_pieces(self, texts: Sequence[str]) -> list[list[int]]:
        """The tokens that each text would have in the middle of a longer one."""
        if not self.adds_space:
            return self.tokenize_each(texts)
        line_break, *pieces = self.tokenize_each([f"\n{text}" for text in ("", *texts)])
        return [tokens[len(line_break) :] for tokens in pieces]

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space in front of a text, as SentencePiece does."""
        alone, after_line_break = self.tokenize_each(["a", "\na"])
        return alone != after_line_break[-1:]

    @property
    def text_mark(self) -> str | None:
        """The mark that this bundle uses to break control tokens in a message, if any. See control_tokens.py."""
        return self.bundle.manifest.text_mark if self.bundle.manifest else None

    @cached_property
    def start_ids(self) -> list[int]:
        """The tokens that the runtime puts in front of a conversation."""
        return self._ids(self.bundle.metadata.start_token)

    @cached_property
    def start_text(self) -> str:
        return self.detokenize(self.start_ids) if self.start_ids else ""

    @cached_property
    def stop_tokens(self) -> list[list[int]]:
        """The sequences of tokens that end a reply."""
        return [self._ids(stop) for stop in self.bundle.metadata.stop_tokens]

    @cached_property
    def stop_texts(self) -> dict[int, str]:
        """The text of each single token that ends a reply, by its id."""
        return {ids[0]: self.detokenize(ids) for ids in self.stop_tokens if len(ids) == 1}

    def _ids(self, token: Any) -> list[int]:
        ids = self.tokenize(token.token_str) if token.token_str else token.token_ids.ids
        return [each for each in ids if each >= 0]
