from collections.abc import Sequence

from forebay.kernels import Hashes, Positions
from forebay.kernels.rows import Rows

class Keys:
    rows: Rows
    hashes: Hashes
    def __init__(self, rows: Rows, columns: Sequence[int], hashes: Hashes) -> None: ...
    def group(self) -> tuple[Positions, Positions]: ...

def hash_keys(rows: Rows, columns: Sequence[int], prefix: int, seed: int) -> Hashes: ...
