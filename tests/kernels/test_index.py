import numpy as np
import pyarrow as pa
import pytest

from forebay.kernels.gather import Refs
from forebay.kernels.index import HashIndex, SortedIndex
from forebay.kernels.rows import Rows
from kernels.samples import (
    NESTED,
    SCALARS,
    assert_holds,
    collisions,
    draw,
    draw_keys,
    every_scalar,
    ints,
    keys_of,
)


def blank(kinds):
    return Rows(pa.record_batch({f"c{at}": pa.nulls(1, kind) for at, kind in enumerate(kinds)}))


def assert_finds(rng, find, kinds, mask, keys, stored):
    """`stored` maps the text of a key to its row, whose last column is compared."""
    probes = [rng.randrange(len(keys)) for _ in range(80)]
    refs = Refs(blank(kinds), len(probes))
    find(keys_of(rng, kinds[:2], keys, mask), ints(probes), refs)
    rows = [stored.get(repr(keys[at])) for at in probes]
    assert refs.found().tolist() == [row is not None for row in rows]
    assert_holds(refs.gather([2])[0], [row and row[2] for row in rows], kinds[2])
    assert_holds(
        refs.select(ints([5, 0])).gather([2])[0],
        [row and row[2] for row in (rows[5], rows[0])],
        kinds[2],
    )


@every_scalar
@collisions
def test_hash_index_finds_the_newest_row_as_of_each_snapshot(rng, kind, mask):
    kinds = [kind, pa.string(), rng.choice(SCALARS + NESTED)]
    keys, index = draw_keys(rng, kind, 60), HashIndex(keys_of(rng, kinds, []))
    stored, snapshots = {}, {0: {}}
    for size in (3, 0, 70, 1, 40):
        rows = [(*rng.choice(keys[:45]), draw(rng, kinds[2])) for _ in range(size)]
        wanted = np.array([rng.random() < 0.8 for _ in rows], np.bool_)
        index.add(keys_of(rng, kinds, rows, mask), wanted)
        stored |= {repr(row[:2]): row for row, keep in zip(rows, wanted, strict=True) if keep}
        snapshots[index.size] = dict(stored)
    for limit, stored in snapshots.items():
        assert_finds(rng, lambda *a, n=limit: index.find(*a, n), kinds, mask, keys, stored)


def test_hash_index_lists_newest_rows_and_all_rows_of_a_prefix(rng):
    kinds, history = [pa.int32()] * 3, []
    index = HashIndex(keys_of(rng, kinds, []))
    for step in range(6):
        rows = [(key // 4, key % 4, step) for key in rng.sample(range(40), 15)]
        index.add(keys_of(rng, kinds, rows), np.ones(15, np.bool_))
        history += rows

    def listed(refs, hashes):
        rows = list(zip(*(array.to_pylist() for array in refs.gather(range(3))), strict=True))
        assert hashes.tolist() == keys_of(rng, kinds, rows).hashes.tolist()
        return rows

    prefixes = keys_of(rng, kinds[:1], [(3,), (7,), (3,), (99,)], key=[0]).hashes
    for limit in (0, 45, 90):
        newest = {row[:2]: row for row in history[:limit]}
        assert sorted(listed(*index.newest(blank(kinds), limit))) == sorted(newest.values())
        matches = [row for row in history[:limit] if row[0] in (3, 7)]
        assert listed(*index.with_prefix(blank(kinds), prefixes, limit)) == matches


def sorted_index(rng, kinds, rows, mask):
    by_hash = {}
    for row, value in zip(rows, keys_of(rng, kinds, rows, mask).hashes.tolist(), strict=True):
        by_hash.setdefault(value, []).append(row)
    hashes, step = sorted(by_hash), len(by_hash) // 3 + 1
    blocks = [hashes[at : at + step] for at in range(0, len(hashes), step)]
    index = SortedIndex(keys_of(rng, kinds, []), np.array([b[-1] for b in blocks], np.uint64))
    for number, block in enumerate(blocks):
        index.attach(number, keys_of(rng, kinds, [r for h in block for r in by_hash[h]], mask))
    return index


@every_scalar
@collisions
def test_sorted_indexes_find_each_key_in_the_newest_run_that_has_it(rng, kind, mask):
    kinds = [kind, pa.string(), rng.choice(SCALARS + NESTED)]
    keys = [(draw(rng, kind), rng.choice(["", "x", None])) for _ in range(300)]
    runs = [{repr(k): (*k, draw(rng, kinds[2])) for k in rng.sample(keys, n)} for n in (1, 0, 200)]
    indexes = [sorted_index(rng, kinds, list(run.values()), mask) for run in runs]

    def find(*arguments):
        for index in indexes:
            index.find(*arguments)

    assert_finds(rng, find, kinds, mask, keys, runs[2] | runs[0])


def test_indexes_refuse_rows_and_probes_that_do_not_fit(rng):
    kinds = [pa.int32(), pa.int32()]
    keys, other = keys_of(rng, kinds, [(1, 2)]), keys_of(rng, [pa.int64()] * 2, [(1, 2)])
    with pytest.raises(TypeError, match="another schema"):
        HashIndex(keys).add(other, np.ones(1, np.bool_))
    with pytest.raises(TypeError, match="does not fit"):
        HashIndex(keys).find(other, ints([0]), Refs(blank(kinds), 1), 0)
    with pytest.raises(IndexError):
        SortedIndex(keys, keys.hashes).find(keys, ints([1]), Refs(blank(kinds), 1))
    with pytest.raises(ValueError, match="fence"):
        SortedIndex(keys, keys.hashes + 1).attach(0, keys)
