"""Shared thread pools for Arrow, NumPy and SciPy calls, which release the GIL."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from itertools import chain, islice

import pyarrow as pa

from relcomp.config import get_config


class ThreadPool(ThreadPoolExecutor):
    """Runs tasks in the calling thread once the main thread has ended, which stops all pools.

    Other threads and `atexit` handlers may still run queries then.
    """

    def submit[**P, T](
        self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> Future[T]:
        try:
            return super().submit(function, *args, **kwargs)
        except RuntimeError as error:
            # After a failure to start a thread, the task is already in the queue.
            if not str(error).startswith("cannot schedule new futures"):
                raise
        future = Future[T]()
        future.set_result(function(*args, **kwargs))
        return future


@cache
def _create_pool(_process_id: int, thread_count: int) -> ThreadPoolExecutor:
    return ThreadPool(thread_count, "relcomp")


def get_thread_pool(thread_count: int) -> ThreadPoolExecutor:
    """Return this process's pool. It is reused, because a new thread starts with cold memory."""
    return _create_pool(os.getpid(), thread_count)


def map_in_threads[S, T](function: Callable[[S], T], items: Sequence[S], row_count: int) -> list[T]:
    """Apply `function` to `items`, in parallel if `row_count` is at least `min_threaded_rows`."""
    if row_count < get_config().min_threaded_rows or len(items) < 2:
        return list(map(function, items))
    return list(parallel_map(function, items, threads=pa.cpu_count() + 1))


def map_partitions[S, T](function: Callable[[S], T], partitions: Sequence[S]) -> list[T]:
    """Apply `function` to one or more `partitions` in parallel, each taking about a millisecond.

    Waking a thread can take as long, so the caller runs each partition that none has started.
    """
    pool = get_thread_pool(pa.cpu_count() + 1)
    first, *others = partitions
    futures = [pool.submit(copy_context().run, function, partition) for partition in others]
    return [
        function(first),
        *(
            function(partition) if future.cancel() else future.result()
            for partition, future in zip(others, futures, strict=True)
        ),
    ]


def parallel_map[S, T](
    function: Callable[[S], T], items: Iterable[S], *, threads: int
) -> Iterator[T]:
    """Run `Executor.map` in the caller's context, which carries its `np.errstate`.

    The pool is shared, so `function` would deadlock if it waited for other tasks of the pool.
    """
    context = copy_context()
    yield from get_thread_pool(threads).map(lambda item: context.copy().run(function, item), items)


def map_ahead[S, T](
    function: Callable[[S], T], items: Iterable[S], thread_count: int
) -> Generator[T]:
    """Yield `function(item)` in order, consuming `items` at most `thread_count` results ahead.

    It has its own threads, so `function` may use a shared pool, and no task outlives it.
    """
    items = iter(items)
    if len(head := [*islice(items, 2)]) < 2:
        yield from map(function, head)
        return
    items = chain((head.pop(0) for _ in range(2)), items)
    with ThreadPool(thread_count, "relcomp") as pool:
        yield from pool.map(function, items, buffersize=thread_count)


def split_rows_by_core(row_count: int) -> list[slice]:
    """Split `row_count` rows into at most one slice per core."""
    length = max(-(-row_count // pa.cpu_count()), get_config().min_threaded_rows)
    return [slice(start, start + length) for start in range(0, max(row_count, 1), length)]
