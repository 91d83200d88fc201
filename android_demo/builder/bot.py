"""What makes the sample a product's own bot: its system message, its tools, and how it samples."""

from dataclasses import dataclass
from typing import Self

from mobilize.bundle.reader import Bundle
from mobilize.chat.conversation import RefusedError
from mobilize.chat.messages import read_history
from mobilize.errors import BadInputError, PlatformError
from mobilize.progress import Progress
from mobilize.runtime import Engine

TOOLS = ("calculator", "none")
MAX_SYSTEM_LENGTH = 100_000
DEFAULT_CONTEXT = 4096  # of the app, for a bundle that states no cap


@dataclass(frozen=True)
class Bot:
    system: str | None = None
    tools: str = TOOLS[0]
    greedy: bool = False
    repetition_penalty: float | None = None  # None for the bundle's own

    @classmethod
    def read(cls, system: str | None, tools: str | None, greedy: bool = False, penalty: float | None = None) -> Self:
        """Checks a bot's options. A system message may come from a file, so its BOM and line endings are cleaned."""
        if (chosen := TOOLS[0] if tools is None else tools.strip().lower()) not in TOOLS:
            raise BadInputError(f"The app has no tool {tools!r:.80}. Give --tools {' or '.join(TOOLS)}.")
        if system is not None:
            system = system.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").strip()
            if not system or len(system) > MAX_SYSTEM_LENGTH or "\0" in system:
                raise BadInputError(f"--system takes a text of 1 to {MAX_SYSTEM_LENGTH:,} characters, with no NUL.")
            read_history([{"role": "system", "content": system}])  # refuses a wrong encoding
        return cls(system, chosen, greedy, penalty)


def require_system_is_seen(system: str, bundle: Bundle, progress: Progress) -> None:
    """Loads the bundle on this computer, and checks that the system message fits its template and its context."""
    cap = bundle.context or DEFAULT_CONTEXT
    if "cpu" not in bundle.backends or not bundle.path.name.endswith(".litertlm"):
        progress.note(f"This computer can't load {bundle.path}, so the system message was not tried.")
        return
    try:
        with progress.task("try it"), Engine(bundle, context=cap) as engine:
            try:
                with engine.chat([{"role": "system", "content": system}]) as chat:
                    tokens = len(engine.tokenize(chat.render("Hi")))
            except RefusedError as error:
                raise BadInputError(
                    f"{bundle.path} can't start a chat with a system message: {error.reason}\nLeave --system out, or "
                    "export the model with a --chat-template that takes one."
                ) from error
    except PlatformError as error:
        progress.note(f"The system message was not tried. {error}")
        return
    taken = f"With the system message, a chat starts at {tokens} tokens, and {bundle.path} holds {cap}."
    if tokens >= cap:
        raise BadInputError(f"{taken} Shorten it, or export the model with a larger --ctx.")
    if tokens > cap / 2:
        progress.note(f"{taken} That leaves little for the chat.")
