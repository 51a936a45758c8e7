"""The setting of Python's garbage collector in a process that plans or grades runs."""

import gc


def collect_rarely() -> None:
    """Imports and trials make many small objects and few cycles."""
    gc.set_threshold(100_000, 20, 100)
