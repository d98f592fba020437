"""Lets the trainer finish its step and save before Ctrl-C or SIGTERM takes effect."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Yield the signals received so far, and raise `Interrupted` on leaving. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise Interrupted(number)
        received.append(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if in_main_thread}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise Interrupted(received[0])
