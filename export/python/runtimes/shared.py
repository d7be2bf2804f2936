"""What some runtimes need."""

import threading


def require_cpu(device):
    if device.upper() != "CPU":
        raise ValueError(f"this runner has no device {device}, only CPU")


def one_at_a_time(function):
    """Let threads take turns with a function. The others read their images meanwhile."""
    lock = threading.Lock()

    def in_turn(tensor):
        with lock:
            return function(tensor)

    return in_turn
