import pyarrow as pa

from forebay.kernels import Positions
from forebay.kernels.rows import Rows

def binary_rows(rows: Rows) -> pa.Array: ...
def murmur3(rows: Rows, column: int, seed: int) -> Positions: ...
