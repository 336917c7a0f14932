"""Runs a function in a child process that starts quickly, has a memory limit, and can be sent a signal."""

import multiprocessing
import os
import resource
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tasksuite as ts

MAX_MEMORY_GROWTH_BYTES = 2 * 2**30
TIMEOUT_SECONDS = 60
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["tasksuite.studies.run", "tasksuite.inference.adaptation", "tasksuite.readers.table_reader", "torch._dynamo"]
)


class Outcome(NamedTuple):
    """How a child process ended, with the function's result or the error message.

    The status is `refused` for a `UsageError` or a `DivergedError`, `traceback` for any other exception, `stopped` if
    the parent's signal ended the process, and `crashed` if it ended by itself with no reply.
    """

    status: Literal["done", "refused", "traceback", "stopped", "crashed", "hung"]
    value: Any = None


def _limit_memory() -> None:
    data_page_count = int(Path("/proc/self/statm").read_text().split()[5])
    limit = data_page_count * resource.getpagesize() + MAX_MEMORY_GROWTH_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _run_child(connection: Connection, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    import torch

    torch.set_num_threads(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    _limit_memory()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        connection.send("started")
        connection.send(Outcome("done", function(*arguments)))
    except (ts.UsageError, ts.DivergedError) as error:
        connection.send(Outcome("refused", str(error)))
    except KeyboardInterrupt:
        connection.send(Outcome("stopped"))
    except BaseException as error:
        connection.send(Outcome("traceback", f"{type(error).__name__}: {error}"[:300]))


class ChildProcess:
    """A process that runs `function(*arguments)`. The constructor returns once the call is about to start."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._receiver, sender = _CONTEXT.Pipe(duplex=False)
        self._process = _CONTEXT.Process(target=_run_child, args=(sender, function, arguments), daemon=True)
        self._process.start()
        sender.close()
        self._receiver.recv()

    def wait(self, timeout: float = TIMEOUT_SECONDS, stop_signal: signal.Signals = signal.SIGKILL) -> Outcome:
        """Wait for the outcome, and send `stop_signal` if there is none after `timeout` seconds."""
        ended_in_time = self._receiver.poll(timeout)
        if not ended_in_time:
            os.kill(self._process.pid, stop_signal)
        try:
            return self._receiver.recv() if self._receiver.poll(TIMEOUT_SECONDS) else Outcome("hung")
        except EOFError:
            return Outcome("crashed" if ended_in_time else "stopped")
        finally:
            self._process.kill()
            self._process.join()
