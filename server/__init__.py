"""OpenAI's API for a loaded model. docs/serve.md is the manual."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import uvicorn

from mobilize.chat.chat import ChatEngine
from mobilize.errors import BadInputError, PlatformError
from mobilize.server.app import Service
from mobilize.server.guard import KEY_VARIABLE, Guard, is_loopback
from mobilize.server.worker import Worker

__all__ = ["serve"]

MAX_QUEUE = 1024
SPARE_CONNECTIONS = 512  # allowed beyond the queue's length. Each may hold a request's body in memory.
STOP_S = 2  # how long a client gets to read the end of its reply when the server stops


@contextmanager
def serve(
    engine: AbstractContextManager[ChatEngine],
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    name: str | None = None,
    queue: int = 32,
    drop_oldest: bool = False,
    log: Callable[[str], None] = lambda line: None,
) -> Iterator[str]:
    """Answer requests until the block ends, and yield the base URL. Port 0 is any that is free.

    `engine` is `load(...)` or `Engine(...)`, which is entered here and closed at the end.
    """
    key = os.environ.get(KEY_VARIABLE, "").strip() or None
    if not is_loopback(host) and not key:
        raise BadInputError(
            f"Other computers can reach {host!r}, so the server needs an API key. Set {KEY_VARIABLE} to a long "
            "random text, or leave out --host."
        )
    if key and not (key.isascii() and key.isprintable()):
        raise BadInputError(f"{KEY_VARIABLE} has characters that an HTTP header can't carry. Use ASCII.")
    if not 0 <= queue <= MAX_QUEUE:
        raise BadInputError(f"The queue is {queue}. Give 0 to {MAX_QUEUE}.")
    with _listen(host.strip("[]"), port) as listener, engine as loaded, Worker(loaded, queue) as worker:
        service = Service(worker, name or loaded.bundle.path.stem, drop_oldest, log)
        config = uvicorn.Config(
            Guard(service.app(), key, is_loopback(host)),
            http="h11",
            ws="none",
            loop="asyncio",
            lifespan="off",
            log_config=None,
            log_level="error",
            proxy_headers=False,
            limit_concurrency=queue + SPARE_CONNECTIONS,
            timeout_graceful_shutdown=STOP_S,
        )
        server = uvicorn.Server(config)
        address, port = listener.getsockname()[:2]
        thread = threading.Thread(target=server.run, args=[[listener]], name="mobilize-http", daemon=True)
        thread.start()
        try:
            yield f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        finally:
            worker.stop()
            server.should_exit = True
            thread.join()


def _listen(host: str, port: int) -> socket.socket:
    """Opens the server's socket. Call it before the model is pushed and loaded, so that a port in use fails at once."""
    if not 0 <= port <= 65535:
        raise BadInputError(f"The port is {port}. Give 1 to 65535, or 0 for any that is free.")
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        why = str(error.strerror).partition(" (while")[0]
        raise PlatformError(f"Can't listen on {host}, port {port}: {why}. Give another --port or --host.") from error
