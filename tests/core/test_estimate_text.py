import math

from qrover.core.estimate import Estimate


def test_two_estimates_differ_beyond_the_root_sum_of_squares_of_their_facing_margins():
    lower = Estimate(0.0, -100.0, 3.0, 10)  # the margins that face each other are 3 and 4, which give 5
    far, near = Estimate(5.1, 1.1, 100.0, 10), Estimate(4.9, 0.9, 100.0, 10)
    assert lower.differs_from(far)
    assert far.differs_from(lower)
    assert not lower.differs_from(near)
    assert not lower.differs_from(Estimate(1e9, -math.inf, math.inf, 1))


def test_an_estimate_has_the_digits_that_its_interval_warrants():
    estimate = Estimate(12.3456, 12.1, 12.6, 10)
    assert estimate.text_parts() == ("12.35", "95% interval 12.10 to 12.60")
    assert str(estimate) == "12.35 (95% interval 12.10 to 12.60)"
