"""Thread pools that last for one call, so that a forked process inherits no dead pool."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import batched

from mmedge.runtime.system.cpu_limits import get_cpu_count

_MAX_PENDING_TASKS = 4096  # A pending future takes over a kilobyte.


def get_worker_count() -> int:
    """The maximum number of threads that `parallel_map` uses."""
    return min(8, get_cpu_count())


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Map a function that releases the GIL."""
    worker_count = min(len(items), get_worker_count())
    if worker_count < 2:
        return [function(item) for item in items]
    with ThreadPoolExecutor(worker_count, "mmedge") as executor:
        chunks = batched(items, _MAX_PENDING_TASKS)
        return [result for chunk in chunks for result in executor.map(function, chunk)]


def lazy_parallel_map[T, R](
    function: Callable[[T], R], items: Iterable[T], max_concurrency: int
) -> Iterator[R]:
    """A lazy, ordered map with up to `max_concurrency` calls in flight."""
    if max_concurrency == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(max_concurrency, "mmedge-call") as executor:
        pending: deque[Future[R]] = deque()
        for item in items:
            pending.append(executor.submit(function, item))
            if len(pending) == max_concurrency:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yields `items`, producing the next one in a thread. No item may be None."""
    if get_cpu_count() == 1:
        yield from items
        return
    with ThreadPoolExecutor(1, "mmedge-prefetch") as executor:
        item = next(items, None)
        while item is not None:
            next_item = executor.submit(next, items, None)
            yield item
            item = next_item.result()
