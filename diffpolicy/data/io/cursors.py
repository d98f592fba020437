"""Open decoders kept between reads, so that a read which follows another carries on where that one stopped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Generic, Protocol, TypeVar


class Cursor(Protocol):
    def reaches(self, position: int) -> bool:
        """Whether reading on gets there sooner than a seek."""

    def close(self) -> None: ...


CursorType = TypeVar("CursorType", bound=Cursor)


class CursorPool(Generic[CursorType]):
    """Keeps the `size` most recently used. Each is lent to one thread at a time."""

    def __init__(self, size: int) -> None:
        self._size, self._lock = size, Lock()
        self._idle: list[tuple[object, CursorType]] = []

    @contextmanager
    def borrow(
        self, stream: object, position: int, create: Callable[[], CursorType], keep: bool
    ) -> Iterator[CursorType]:
        cursor = self._take(stream, position) or create()
        try:
            yield cursor
        except BaseException:
            cursor.close()
            raise
        if not keep:
            cursor.close()
            return
        with self._lock:
            self._idle.append((stream, cursor))
            if len(self._idle) > self._size:
                self._idle.pop(0)[1].close()

    def _take(self, stream: object, position: int) -> CursorType | None:
        with self._lock:
            same = [index for index, (other, _) in enumerate(self._idle) if other == stream]
            near = [index for index in same if self._idle[index][1].reaches(position)]
            if near:
                return self._idle.pop(near[-1])[1]
            # Only the one about to be closed is sent elsewhere: another thread may be coming back for the rest.
            return self._idle.pop(0)[1] if same[:1] == [0] and len(self._idle) == self._size else None
