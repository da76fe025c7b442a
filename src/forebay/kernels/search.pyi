from forebay.kernels import Positions
from forebay.kernels.rows import Rows

def equal_ranges(stored: Rows, wanted: Rows) -> tuple[Positions, Positions]: ...
