"""Thread pools: an ordered map that collects per-item errors, and a map for array computations."""

import collections
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import threadpoolctl
from tqdm import tqdm

from noisy_sed.errors import InputError, format_item_list
from noisy_sed.process import CPU_COUNT

_MAX_PREFETCH_BYTES = 2**26
_THREAD_COUNT = CPU_COUNT + 2  # the extra threads run while others block on the disk or on XLA
_MAX_PREFETCH_ITEMS = 2 * _THREAD_COUNT


def map_concurrently[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    errors: dict[Any, str],
    description: str | None = None,
    get_size: Callable[[Item], int] = lambda _: 0,
    is_cpu_bound: bool = False,
) -> Iterator[tuple[Item, Result]]:
    """Applies `function` to `items` in threads. Unlike `Executor.map`, it bounds the prefetched bytes.

    Args:
      function: Called once per item. An `InputError` skips that item, and any other exception propagates.
      items: Consumed lazily.
      errors: Receives the message of each `InputError`, keyed by its item.
      description: The title of a progress bar, which is shown if `items` has a length.
      get_size: Returns the memory that an item occupies, in bytes.
      is_cpu_bound: Whether `function` mostly runs NumPy. Extra threads, also those of BLAS, would then only compete.

    Yields:
      `(item, result)`, in the order of `items`.
    """

    def call_catching_error(item: Item) -> Result | InputError:
        try:
            return function(item)
        except InputError as error:
            return error

    def iterate_results() -> Iterator[tuple[Item, Result | InputError]]:
        pending: collections.deque[tuple[Item, Future[Result | InputError], int]] = collections.deque()
        for item in items:
            pending.append((item, pool.submit(call_catching_error, item), get_size(item)))
            while len(pending) > _MAX_PREFETCH_ITEMS or sum(size for _, _, size in pending) > _MAX_PREFETCH_BYTES:
                oldest_item, future, _ = pending.popleft()
                yield oldest_item, future.result()
        yield from ((item, future.result()) for item, future, _ in pending)

    pool, item_count = ThreadPoolExecutor(CPU_COUNT if is_cpu_bound else _THREAD_COUNT), operator.length_hint(items)
    show_progress = bool(description and item_count)
    blas_limit = _get_threadpool_controller().limit(limits=1, user_api="blas") if is_cpu_bound else None
    try:
        for item, result in tqdm(iterate_results(), description, item_count, unit="clip", disable=not show_progress):
            if isinstance(result, InputError):
                errors[item] = str(result)
            else:
                yield item, result
    finally:
        pool.shutdown(cancel_futures=True)
        if blas_limit:
            blas_limit.restore_original_limits()


def raise_read_errors(errors: Mapping[Any, str], hint: str = "") -> None:
    """Raises an `InputError` that lists every distinct message in `errors`, then `hint`. Does nothing if it is empty.

    The list is never shortened, so that the user can repair all inputs at once.
    """
    if messages := dict.fromkeys(errors.values()):  # segments of one file can fail with the same message
        raise InputError(
            f"{len(messages):,} of the inputs cannot be read:{format_item_list(messages, len(messages))}{hint}"
        )


def map_threads[Result](function: Callable[..., Result], *iterables: Iterable, max_workers: int = 8) -> list[Result]:
    """Returns `list(map(function, *iterables))`, computed in at most `max_workers` threads.

    BLAS is limited to one thread meanwhile, because its idle threads busy-wait on the cores.
    """
    calls = list(zip(*iterables, strict=True))
    if (worker_count := min(CPU_COUNT, max_workers, len(calls))) <= 1:
        return [function(*arguments) for arguments in calls]
    with _get_threadpool_controller().limit(limits=1, user_api="blas"), ThreadPoolExecutor(worker_count) as pool:
        return list(pool.map(lambda arguments: function(*arguments), calls))


@functools.cache
def _get_threadpool_controller() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
