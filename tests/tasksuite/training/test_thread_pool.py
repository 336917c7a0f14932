"""The pool of single-core threads."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tasksuite.training.thread_pool import get_single_core_executor


def test_only_pool_threads_are_limited_to_one_core():
    default_thread_count = torch.get_num_threads()
    executor = get_single_core_executor(3)
    assert set(executor.map(lambda _: torch.get_num_threads(), range(9))) == {1}
    assert torch.get_num_threads() == default_thread_count
    with ThreadPoolExecutor(1) as new_executor:
        assert new_executor.submit(torch.get_num_threads).result() == default_thread_count
