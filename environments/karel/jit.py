"""The numba decorator for Karel's inner loops, whose machine code is cached on disk."""

import logging

from numba import njit
from numba.core import event

logger = logging.getLogger(__name__)

jit = njit(cache=True, nogil=True, error_model="numpy")


class _CompilationListener(event.Listener):
    """Logs one message when numba first compiles a function of this package, which explains the delay."""

    def __init__(self) -> None:
        self._has_logged = False

    def on_start(self, compile_event: event.Event) -> None:
        module_name = compile_event.data["dispatcher"].py_func.__module__
        if not self._has_logged and module_name.startswith(__package__):
            self._has_logged = True
            logger.info("Compiling Karel with numba. This takes up to 30 seconds, and the result is cached.")

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationListener())
