"""The signals with which a scheduler or a terminal tells a job to stop."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

STOP_SIGNALS = [
    signal.Signals[name] for name in ("SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP") if hasattr(signal, name)
]


class Stopped(SystemExit):
    """A signal cut the work short. The exit status is the shell's for that: 128 and the signal's number."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)
        self.signal = signal.Signals(number)


def handle(handler: Callable[[int, Any], None], signals: Iterable[signal.Signals] = STOP_SIGNALS) -> None:
    """Give these signals a handler. Only the main thread can, and under `nohup` a hangup stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in signals:
        if number.name != "SIGHUP" or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, handler)


def stop_at_once() -> None:
    """From now on a signal raises `Stopped`, so that locks and scratch files go. Ctrl-C stays Python's."""
    handle(_raise_stopped, [number for number in STOP_SIGNALS if number != signal.SIGINT])


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """`stop_at_once` within the block, after which the signals have their earlier handlers again."""
    earlier = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    stop_at_once()
    try:
        yield
    finally:
        for number, handler in earlier.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


def _raise_stopped(number: int, frame: Any) -> NoReturn:
    signal.signal(number, signal.SIG_DFL)  # should the clean-up hang, a second signal ends it
    raise Stopped(number)
