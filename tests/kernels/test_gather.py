import pyarrow as pa
import pytest

from forebay.kernels import TooLarge
from forebay.kernels.gather import take
from forebay.kernels.rows import Rows
from kernels.samples import assert_holds, column, draw, every_type, ints


@every_type
@pytest.mark.parametrize(("size", "count"), [(0, 0), (9, 0), (1, 8), (40, 67)])
def test_take_copies_the_chosen_rows(rng, kind, size, count):
    values = [draw(rng, kind) for _ in range(size)]
    chosen = [rng.randrange(size) for _ in range(count)]
    (taken,) = take(column(rng, kind, values), [1], ints(chosen))
    assert_holds(taken, [values[at] for at in chosen], kind)


def test_take_drops_the_elements_that_lie_under_a_null():
    lists = pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=pa.array([True, False]))
    (taken,) = take(Rows(pa.record_batch({"c": lists})), [0], ints([0, 1]))
    assert (taken.to_pylist(), taken.values.to_pylist()) == ([None, [3]], [3])


@pytest.mark.parametrize(("number", "position"), [(0, -1), (0, 2), (1, 0), (-1, 0)])
def test_take_refuses_what_is_out_of_range(number, position):
    with pytest.raises(IndexError):
        take(Rows(pa.record_batch({"c": [1, 2]})), [number], ints([position]))


def test_take_refuses_a_result_that_would_overflow_its_offsets():
    with pytest.raises(TooLarge):
        take(Rows(pa.record_batch({"c": [bytes(1 << 20)]})), [0], ints([0] * 5000))
