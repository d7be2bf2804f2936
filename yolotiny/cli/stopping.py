"""Stop in good order on Ctrl-C, and on SIGTERM, which `docker stop` and systemd send."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# A shell reports a process that a signal ended as this plus the signal's number.
_SIGNALLED = 128
_RETRY_SECONDS = 0.05


@contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Let Ctrl-C or SIGTERM interrupt the block, and then exit with that signal's usual status."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        # Some supervisors send SIGTERM twice, which must not cut short the saving of results.
        if len(received) == 1 or number == signal.SIGINT:
            raise KeyboardInterrupt

    def interrupt_again(lost: "sys.UnraisableHookArgs") -> None:
        # Python drops an exception that is raised in a finalizer, or in a hook around a fork.
        if received and lost.exc_type is KeyboardInterrupt:
            retry = threading.Timer(_RETRY_SECONDS, signal.raise_signal, [received[0]])
            received.clear()
            retry.start()
        else:
            report_lost(lost)

    report_lost = sys.unraisablehook
    sys.unraisablehook = interrupt_again
    # A shell's background job ignores Ctrl-C, and must go on doing so.
    is_in_background = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    numbers = [signal.SIGTERM] if is_in_background else [signal.SIGTERM, signal.SIGINT]
    before = {number: signal.signal(number, interrupt) for number in numbers}
    try:
        yield
    except BaseException:
        # A library that is interrupted while it loads reports an error of its own.
        if received:
            raise SystemExit(_SIGNALLED + received[0]) from None
        raise
    finally:
        sys.unraisablehook = report_lost
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
