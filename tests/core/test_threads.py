from qrover.core import concurrency


def test_jobs_come_back_in_order():
    assert concurrency.run_in_threads([lambda: 1, lambda: 2, lambda: 3]) == [1, 2, 3]


def test_jobs_may_start_more_jobs_than_there_are_threads():
    def inner(first, last):
        return concurrency.map_ranges(lambda a, b: b - a, last - first, 5)

    assert concurrency.map_ranges(inner, 1_000, 20) == [[10] * 5] * 20
