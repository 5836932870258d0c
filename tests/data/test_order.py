import itertools

from hypothesis import assume, given
from hypothesis import strategies as st

from pipeline.data.order import SampleOrder, share

orders = st.builds(SampleOrder, st.integers(1, 1500), st.integers(1, 24), st.integers(0, 9), st.integers(1, 16))


def lane(order, index, first_step, steps):
    served = (window.stored[position] for window in order.windows(index, first_step) for position in window.served)
    return list(itertools.islice(served, steps))


def epoch(order, number):
    steps = order.steps_per_epoch
    return [image for index in range(order.batch_size) for image in lane(order, index, number * steps, steps)]


@given(orders)
def test_an_epoch_has_each_image_once_and_a_different_remainder(order):
    assume(order.images >= order.batch_size)
    first, second = epoch(order, 0), epoch(order, 1)
    assert len(first) == len(set(first)) == len(set(second)) == order.images - order.remainder
    assert set(first) <= set(range(order.images)) and order.remainder < order.batch_size
    assert (set(first) != set(second)) == bool(order.remainder)
    assert first != second or order.images < 8


@given(st.integers(1, 7))
def test_a_dataset_smaller_than_a_batch_wraps_round_evenly(images):
    batch = epoch(SampleOrder(images, 8, 0), 0)
    assert len(batch) == 8 and {batch.count(image) for image in range(images)} <= {8 // images, 8 // images + 1}


@given(orders, st.integers(0, 200))
def test_any_step_is_reached_directly_within_one_window(order, step):
    assert lane(order, 0, step, 40) == lane(order, 0, 0, step + 40)[step:]
    assert 0 < len(next(order.windows(0, step)).served) <= len(next(order.windows(0, step)).stored) <= 32


@given(st.integers(1, 64), st.integers(1, 64))
def test_shares_cover_the_batch_and_none_is_empty(batch, ranks):
    assume(ranks <= batch)
    shares = [share(range(batch), rank, ranks) for rank in range(ranks)]
    assert list(itertools.chain(*shares)) == list(range(batch))
    assert 1 <= min(map(len, shares)) >= max(map(len, shares)) - 1


def test_a_large_dataset_is_read_in_long_runs():
    windows = list(itertools.islice(SampleOrder(118_287, 64, 0).windows(5, 0), 50))
    runs = [run for window in windows for run in window.runs()]
    assert [first + n for first, count in runs for n in range(count)] == [s for w in windows for s in w.stored]
    assert sum(count for _, count in runs) / len(runs) > 10


def test_the_seed_changes_the_order():
    assert epoch(SampleOrder(500, 8, 0), 0) != epoch(SampleOrder(500, 8, 1), 0)
