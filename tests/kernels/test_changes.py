import numpy as np
import pytest

from forebay.kernels import changes
from kernels.samples import FIRST, draw_chain, ints


@pytest.mark.parametrize("before_images", [False, True])
@pytest.mark.parametrize("size", [0, 80])
def test_list_changes_follows_each_row_in_and_out_of_sight(rng, size, before_images):
    before, expected = draw_chain(rng, size)[0].previous, []
    visible = np.array([rng.random() < 0.6 for _ in range(FIRST + size)])
    records = rng.sample(range(size), size * 3 // 4)
    for record in records:
        old, new = before[record], FIRST + record
        update = [(changes.UPDATE_BEFORE, old)] * before_images + [(changes.UPDATE_AFTER, new)]
        entries = [[[], [(changes.INSERT, new)]], [[(changes.DELETE, old)], update]]
        expected += [(*entry, record) for entry in entries[int(visible[old])][int(visible[new])]]
    listed = changes.list_changes(ints(records), before, FIRST, visible, before_images)
    assert list(zip(*listed, strict=True)) == expected
