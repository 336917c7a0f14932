"""The entry point of the `tasksuite` command and of `python -m tasksuite`."""

import atexit
import os
import sys

from tasksuite.cli import main
from tasksuite.core import registry


def _exit_without_teardown(exit_codes: list[object]) -> None:
    """Skip the second that Python spends finalizing PyTorch, unless user code may have left a file to flush."""
    if exit_codes and isinstance(exit_codes[0], int) and not registry.is_user_code_loaded():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


def run_command() -> None:
    """Run the command line, and exit with its status."""
    exit_codes: list[object] = []
    atexit.register(_exit_without_teardown, exit_codes)  # It is registered first, so it runs after all other handlers.
    try:
        main()
    except SystemExit as exit_request:
        exit_codes.append(exit_request.code)
        raise


if __name__ == "__main__":
    run_command()
