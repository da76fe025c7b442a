import numpy as np
from numpy.typing import NDArray

from forebay.kernels import Flags, Positions

INSERT: int
UPDATE_BEFORE: int
UPDATE_AFTER: int
DELETE: int
HIDDEN: int

def list_changes(
    records: Positions, before: Positions, first: int, visible: Flags, before_images: bool
) -> tuple[NDArray[np.int8], Positions, Positions]: ...
