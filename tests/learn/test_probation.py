import random

from foredraft.learn.probation import Probation


def falls(probation, rng, length, load, count):
    """The number of the first of these requests that shows a fall, or None."""
    for number in range(1, count + 1):
        if probation.add(100, round(100 / rng.gauss(length, 0.15)), load):
            return number
    return None


def test_only_a_clear_fall_at_a_like_load_counts():
    def after_a_swap(length, load):
        probation, rng = Probation(), random.Random(0)
        assert falls(probation, rng, 2.0, load=1, count=100) is None
        probation.begin()
        return falls(probation, rng, length, load, count=300), probation.is_on

    assert after_a_swap(1.6, load=1) == (16, True)
    assert after_a_swap(2.0, load=1) == (None, False)
    assert after_a_swap(1.1, load=20) == (None, False)
