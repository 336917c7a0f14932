"""Threads that each run torch on one core. Small kernels scale better in parallel than split across cores."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier

import torch


@cache
def get_single_core_executor(thread_count: int) -> ThreadPoolExecutor:
    """Return a shared pool of `thread_count` threads, in each of which torch uses one intra-op thread."""
    default_thread_count = torch.get_num_threads()
    executor = ThreadPoolExecutor(thread_count)
    barrier = Barrier(thread_count)

    def initialize_thread(_: int) -> None:
        barrier.wait()  # Ensures that each thread takes exactly one of these calls.
        torch.get_num_threads()  # A thread adopts the process's default at its first call, so make that call now.
        torch.set_num_threads(1)

    list(executor.map(initialize_thread, range(thread_count)))
    torch.set_num_threads(default_thread_count)  # Each call above also changed the default for future threads.
    return executor
