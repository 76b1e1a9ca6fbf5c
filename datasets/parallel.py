"""`map` on all cores: in order, with bounded memory, and with workers that end when their parent does."""

import gc
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain, islice
from typing import Any, TypeVar

from loaderbench.cores import usable_cores
from loaderbench.errors import UsageError
from loaderbench.processes import die_with_parent

T = TypeVar("T")
R = TypeVar("R")

CHUNK_ITEMS = 256
CHUNK_BYTES = 1_000_000
MAX_WORKERS = 32  # one process writes the results, and more than this would only wait for it

_function: Callable[[Any], Any]  # in a worker: the one that it maps


def parallel_map(
    function: Callable[[T], R], items: Iterable[T], nbytes: Callable[[T], int] = lambda _: CHUNK_BYTES
) -> Generator[R, None, None]:
    """Items and results are pickled. The function is not, so it may hold anything.

    `nbytes` forecasts the size of an item's result, so that small ones travel together. By default each goes alone.
    """
    chunks = _chunks(items, nbytes)
    first = list(islice(chunks, min(usable_cores(), MAX_WORKERS)))
    if len(first) < 2:
        yield from map(function, chain.from_iterable(chain(first, chunks)))
        return
    pool = _start(len(first), function)
    pending: deque[Future[list[R]]] = deque()
    try:
        for chunk in chain(first, chunks):
            pending.append(pool.submit(_apply, chunk))
            if len(pending) > 2 * len(first):
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except BrokenProcessPool:
        raise UsageError(
            "A worker process died, most likely for lack of memory: free some, or use fewer cores (taskset)."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _chunks(items: Iterable[T], nbytes: Callable[[T], int]) -> Iterator[list[T]]:
    chunk: list[T] = []
    total = 0
    for item in items:
        chunk.append(item)
        total += nbytes(item)
        if len(chunk) == CHUNK_ITEMS or total >= CHUNK_BYTES:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk


def _apply(chunk: list[Any]) -> list[Any]:
    return [_function(item) for item in chunk]


def _start(workers: int, function: Callable[[Any], Any]) -> ProcessPoolExecutor:
    # Forked, because the other start methods run the caller's script again.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _follow, (os.getpid(), function))
    # The first task forks all workers. They inherit the mask, so Ctrl-C reaches the parent alone.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        pool.submit(int)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return pool


def _follow(parent: int, function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # or a collection would copy every page that the parent's objects lie on
    die_with_parent(parent)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
