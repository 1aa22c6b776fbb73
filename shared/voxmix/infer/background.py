"""Reading the next scan and writing the last mask while the network works on the present one."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def one_ahead(make: Callable[[int], T], numbers: Iterable[int]) -> Iterator[T]:
    """``make(n)`` for each number, with the next one under way in a thread."""
    with ThreadPoolExecutor(1) as pool:
        ready: Future[T] | None = None
        for number in numbers:
            ready, previous = pool.submit(make, number), ready
            if previous:
                yield previous.result()
        if ready:
            yield ready.result()


class OneBehind:
    """Runs one piece of work at a time in a thread. ``failed`` gets its error and its item when the next one comes."""

    def __init__(self, failed: Callable[[BaseException, Any], None]) -> None:
        self.failed = failed
        self._last: tuple[Future[Any], Any] | None = None

    def start(self, work: Callable[[], Any], item: Any) -> None:
        self.finish()
        pool = ThreadPoolExecutor(1)
        self._last = pool.submit(work), item
        pool.shutdown(wait=False)

    def finish(self) -> None:
        last, self._last = self._last, None
        if last and (error := last[0].exception()):
            self.failed(error, last[1])
