import os

import pytest

from mortals import alive
from qrover.core.errors import QroverError
from qrover.workers.pool import WorkerPool
from qrover.workers.process import WorkerDied


def counter_class():
    """A class that is made in a function goes to the workers by value, so they need not import the tests."""

    class Counter:
        def __init__(self, total):
            self.total = total

        def add(self, amount):
            if amount is None:
                os._exit(3)
            self.total += amount
            return self.total

        def process_id(self):
            return os.getpid()

    return Counter


def test_each_worker_keeps_its_object_and_a_dead_one_is_replaced():
    counter = counter_class()
    with WorkerPool(counter, (10,), size=2) as pool:
        assert not pool.workers
        assert pool.call_each(counter.add, {0: (1,), 1: (2,)}) == {0: 11, 1: 12}
        with pytest.raises(QroverError, match="TypeError"):
            pool.call_each(counter.add, {0: ("one",), 1: (2,)})
        replies = pool.call_each(counter.add, {0: (None,), 1: (2,)})
        assert (str(replies[0]), replies[1]) == ("its worker process exited with status 3", 16)
        assert pool.call_each(counter.add, {0: (5,), 1: (2,)}) == {0: 15, 1: 18}
        processes = pool.call_each(counter.process_id, {0: (), 1: ()})
    assert not any(map(alive, processes.values()))


def test_a_task_that_kills_its_workers_spoils_no_other():
    counter = counter_class()
    with WorkerPool(counter, (0,), size=1) as pool:
        replies = dict(pool.map_unordered(counter.add, [1, None, 2], while_waiting=lambda: None))
    assert isinstance(replies.pop(None), WorkerDied)
    assert replies == {1: 1, 2: 2}  # the second came to a new worker


def test_workers_that_cannot_start_are_given_up():
    class Fatal:
        def __init__(self):
            os._exit(4)

    with WorkerPool(Fatal, size=1) as pool, pytest.raises(QroverError, match="cannot start.*status 4"):
        list(pool.map_unordered(print, [1], while_waiting=lambda: None))
