"""Lets the trainer finish its step and save before a signal takes effect."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

# Schedulers warn of a time limit with USR1 or USR2. Windows has neither.
SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2") if hasattr(signal, name)]


class Interrupted(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


@contextmanager
def raised_interrupts() -> Iterator[None]:
    """Signals that would end the process on the spot raise `Interrupted`, so that it can tidy up."""
    with _handled([number for number in SIGNALS if signal.getsignal(number) == signal.SIG_DFL], _raise):
        yield


@contextmanager
def deferred_interrupts() -> Iterator[list[int]]:
    """Yield the signals received so far, and raise `Interrupted` on leaving. A second Ctrl-C does not wait.

    A signal for which the program has a handler of its own goes to that instead: submitit's requeue the job.
    """
    received: list[int] = []

    def note(number: int, frame: object) -> None:
        if received and number == signal.SIGINT:
            raise Interrupted(number)
        received.append(number)

    with _handled(SIGNALS, note):
        yield received
    for number in dict.fromkeys(received):
        handler = signal.getsignal(number)
        (handler if callable(handler) and handler is not signal.default_int_handler else _raise)(number, None)


def _raise(number: int, frame: Any) -> None:
    raise Interrupted(number)


@contextmanager
def _handled(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)
