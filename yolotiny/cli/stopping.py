"""Stop in good order on SIGTERM, which `docker stop` and systemd send."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TERMINATED = 128 + signal.SIGTERM
_RETRY_SECONDS = 0.05


@contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """Let SIGTERM interrupt the block as Ctrl-C does, and then exit with SIGTERM's usual status."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # A second signal must not cut short the saving of results.
        if len(received) == 1:
            raise KeyboardInterrupt

    def interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that is raised in a finalizer, or in a hook around a fork.
        if received and lost.exc_type is KeyboardInterrupt:
            received.clear()
            threading.Timer(_RETRY_SECONDS, signal.raise_signal, [signal.SIGTERM]).start()
        else:
            report_lost(lost)

    report_lost = sys.unraisablehook
    sys.unraisablehook = interrupt_again
    before = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except BaseException:
        # A library that is interrupted while it loads reports an error of its own.
        if received:
            raise SystemExit(_TERMINATED) from None
        raise
    finally:
        sys.unraisablehook = report_lost
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
