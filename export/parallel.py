"""Array work on a few threads, in order and with bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

THREADS = min(4, os.cpu_count() or 1)

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_controller = cache(ThreadpoolController)


def ordered_map(function: Callable[[Item], Outcome], items: Iterable[Item]) -> Iterator[Outcome]:
    """Like `map`, but a few items ahead of the caller. BLAS gets one thread, so that it doesn't compete with these."""
    pending: deque[Future[Outcome]] = deque()
    with _controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(THREADS) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
