"""The entry point."""

import atexit
import gc
import sys
import threading

from evalplane.cli.exits import exit_beside_threads, guarded
from evalplane.cli.terminal_watch import watch_terminal


def _dispatch() -> None:
    from typer.main import get_command  # Only now, so that an early Ctrl-C is already handled.

    from evalplane.cli.application import app
    from evalplane.cli.parser import refuse_repeats, with_implied_values

    command, words = get_command(app), with_implied_values(sys.argv[1:])
    refuse_repeats(command, words)
    command(words, prog_name="evalplane")


def _is_hook_running() -> bool:
    if threading.active_count() == 1:
        return False
    from evalplane.grading import hooks  # Only now, since most commands have no use for it.

    return hooks.is_any_running()


def main() -> None:
    watch_terminal()
    run_command_line()


def run_command_line() -> None:
    atexit.register(gc.freeze)  # Skips a slow garbage collection of all imported objects at exit.
    try:
        sys.exit(guarded(_dispatch))
    except SystemExit as ending:
        if isinstance(ending.code, int) and _is_hook_running():
            exit_beside_threads(ending.code)
        raise
