"""Threads, child processes, signals and progress bars."""
