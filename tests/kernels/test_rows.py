import pyarrow as pa
import pytest

from forebay.kernels.rows import Rows


@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.uint8(), pa.decimal256(40), pa.dictionary(pa.int8(), pa.string())],
    ids=str,
)
def test_rows_refuses_types_that_tables_do_not_store(kind):
    with pytest.raises(TypeError, match="no kernel reads"):
        Rows(pa.record_batch({"c": pa.nulls(1, pa.list_(kind))}))
