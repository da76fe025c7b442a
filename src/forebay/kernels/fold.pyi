from collections.abc import Sequence

import pyarrow as pa

from forebay.kernels import Codes, Flags, Positions
from forebay.kernels.rows import Rows

KEEP: int
ADD: int
ADD_LATE: int
RETRACT: int
CLEAR: int
SET: int

LAST: int
LAST_NON_NULL: int
FIRST_NON_NULL: int
MAX: int
MIN: int

ABSTAINS: int
COMPETES: int
ERASES: int
PROBES: int

class StepError(ArithmeticError): ...

def link(key_of: Positions, key_count: int, first: int) -> tuple[Positions, Positions]: ...

class Chain:
    previous: Positions
    first: int
    size: int
    def __init__(self, previous: Positions, first: int) -> None: ...
    def follow(self, actions: Codes) -> Positions: ...
    def choose(self, actions: Codes, rows: Rows, column: int, rule: int) -> Positions: ...
    def contest(
        self, entries: Codes, rows: Rows, groups: Sequence[Sequence[int]], descending: bool
    ) -> tuple[Positions, Flags]: ...
    def accumulate(self, actions: Codes, rows: Rows, column: int, product: bool) -> pa.Array: ...
