from collections.abc import Sequence
from typing import Any

import pyarrow as pa

def plain_array(values: Sequence[Any], arrow_type: pa.DataType) -> pa.Array | None: ...
