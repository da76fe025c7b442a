"""The per-row loops, in Cython. They read Arrow through its C interface and release the GIL."""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Positions: TypeAlias = NDArray[np.int32]
Hashes: TypeAlias = NDArray[np.uint64]
Codes: TypeAlias = NDArray[np.uint8]
Flags: TypeAlias = NDArray[np.bool_]


class TooLarge(Exception):
    """A batch needs more memory than one step may take. Its caller splits it and tries again."""
