import pyarrow as pa
import pytest

from forebay.kernels.plain import plain_array

SAMPLES = {
    pa.int32(): [0, -(2**31), 2**31 - 1],
    pa.int64(): [0, -(2**63), 2**63 - 1],
    pa.float64(): [0.5, -0.0, float("inf")],
    pa.string(): ["", "é\0😀", "x" * 100],
    pa.binary(): [b"", b"\0\xff"],
}


@pytest.mark.parametrize("kind", SAMPLES, ids=str)
def test_plain_values_give_the_array_that_arrow_makes(kind):
    for values in ([], [None], SAMPLES[kind], [*SAMPLES[kind], None] * 5):
        array = plain_array(values, kind)
        array.validate(full=True)
        assert array.equals(pa.array(values, kind))


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2**31, pa.int32()),
        (2**63, pa.int64()),
        (True, pa.int64()),
        (1, pa.float64()),
        ("\ud800", pa.string()),
        (b"a", pa.string()),
        (1, pa.int8()),
    ],
    ids=ascii,
)
def test_any_other_value_is_left_to_the_full_conversion(value, kind):
    assert plain_array([None, value], kind) is None
