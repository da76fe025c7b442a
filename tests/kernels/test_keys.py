import pyarrow as pa
import pytest

from forebay.kernels.keys import hash_keys
from forebay.kernels.rows import Rows
from kernels.samples import (
    batch,
    collisions,
    column,
    draw_keys,
    every_scalar,
    keys_of,
    stored_bytes,
)


def plain_hash(fields, state):
    def mix(x):
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    for data in fields:
        state = (state + len(data or b"")) % 2**64
        for at in range(0, len(data or b"") or 1, 8):
            state = mix(state ^ int.from_bytes((data or b"")[at : at + 8], "little"))
    return state


@every_scalar
@pytest.mark.parametrize("prefix", [0, 1, 2])
def test_key_hashes_keep_the_form_that_orders_state_files(rng, kind, prefix):
    kinds, keys, seed = [kind, pa.string()], draw_keys(rng, kind, 30), rng.getrandbits(64)
    fields = [list(map(stored_bytes, key, kinds)) for key in keys]
    expected = [
        plain_hash(key[: prefix or 2], seed) >> 32 << 32 | plain_hash(key, seed) % 2**32
        for key in fields
    ]
    assert hash_keys(Rows(batch(rng, kinds, keys)), [0, 1], prefix, seed).tolist() == expected


@every_scalar
@collisions
def test_group_numbers_keys_by_first_appearance(rng, kind, mask):
    for size in (0, 1, 90):
        keys, numbers = draw_keys(rng, kind, size), {}
        expected = [numbers.setdefault(repr(key), len(numbers)) for key in keys]
        key_of, first = keys_of(rng, [kind, pa.string()], keys, mask).group()
        assert key_of.tolist() == expected
        assert first.tolist() == [expected.index(number) for number in numbers.values()]


def test_nested_keys_are_refused(rng):
    with pytest.raises(TypeError, match="scalar"):
        hash_keys(column(rng, pa.int8(), [1]), [0], 0, 0)
