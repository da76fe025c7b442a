"""Each Cython kernel against plain Python, on seeded random input."""

import math
import random
import struct
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from forebay.kernels import TooLarge, changes, fold
from forebay.kernels.buckets import binary_rows, murmur3
from forebay.kernels.gather import Refs, take
from forebay.kernels.index import HashIndex, SortedIndex
from forebay.kernels.keys import Keys, hash_keys
from forebay.kernels.rows import Rows

INTEGERS = [pa.int8(), pa.int16(), pa.int32(), pa.int64()]
NUMBERS = [*INTEGERS, pa.float32(), pa.float64(), pa.decimal128(18, 2), pa.decimal128(38, 4)]
TIMES = [pa.time32("ms"), pa.timestamp("ms"), pa.timestamp("us", "UTC"), pa.timestamp("ns")]
BYTES = [pa.string(), pa.binary(), pa.binary(3), pa.binary(9)]
SCALARS = [pa.bool_(), *NUMBERS, pa.date32(), *TIMES, *BYTES]
NESTED = [
    pa.list_(pa.list_(pa.bool_())),
    pa.map_(pa.string(), pa.list_(pa.decimal128(20, 1))),
    pa.struct({"a": pa.struct({"b": pa.int16(), "c": pa.string()}), "d": pa.list_(pa.int8())}),
    pa.list_(pa.struct({"a": pa.map_(pa.int32(), pa.string()), "b": pa.bool_()})),
]
FLOATS = [0.0, -0.0, 1.5, -2.25, 4096.0, math.inf, -math.inf, math.nan]
every_scalar = pytest.mark.parametrize("kind", SCALARS, ids=str)
every_type = pytest.mark.parametrize("kind", SCALARS + NESTED, ids=str)
# A mask of 0 gives all keys one hash.
collisions = pytest.mark.parametrize("mask", [2**64 - 1, 3 << 62 | 1, 0], ids=hex)


@pytest.fixture
def rng(request):
    return random.Random(request.node.name)


def draw(rng, kind, nulls=0.2):
    """A value of an Arrow type. Dates and times are drawn as their ticks."""
    if rng.random() < nulls:
        return None
    if pa.types.is_map(kind):
        count = rng.randrange(3)
        return [(draw(rng, kind.key_type, 0), draw(rng, kind.item_type)) for _ in range(count)]
    if pa.types.is_list(kind):
        return [draw(rng, kind.value_type) for _ in range(rng.randrange(4))]
    if pa.types.is_struct(kind):
        return {field.name: draw(rng, field.type) for field in kind}
    if kind in BYTES:
        size = kind.byte_width if kind in BYTES[2:] else rng.randrange(20)
        text = "".join(rng.choices("a\0é", k=size))
        return text if kind == pa.string() else text.encode("latin-1")
    if pa.types.is_floating(kind):
        return rng.choice(FLOATS)
    if pa.types.is_decimal(kind):
        bound = 10 ** rng.randint(1, kind.precision)
        return Decimal(f"{rng.randrange(1 - bound, bound)}E-{kind.scale}")
    if pa.types.is_time(kind):
        return rng.randrange(86_400_000)
    bound = 1 << rng.randrange(kind.bit_width)
    return rng.random() < 0.5 if kind == pa.bool_() else rng.randrange(-bound, bound)


def batch(rng, kinds, rows):
    """The rows as a slice of longer arrays, so that no buffer starts at the first row."""
    skip = rng.randrange(12)
    padded = [[draw(rng, kind) for kind in kinds] for _ in range(skip)] + list(rows)
    columns = [pa.array([row[at] for row in padded], kind) for at, kind in enumerate(kinds)]
    return pa.record_batch(columns, [f"c{at}" for at in range(len(kinds))])[skip:]


def column(rng, kind, values):
    """The values as column 1, behind a nested column that shifts the kernels' node numbers."""
    return Rows(batch(rng, [NESTED[2], kind], [(None, value) for value in values]))


def assert_holds(array, values, kind):
    array.validate(full=True)
    expected = pa.array(values, kind)
    assert array.type == kind
    if pa.types.is_floating(kind):  # only the text tells NaN and -0.0 apart
        assert repr(array.to_pylist()) == repr(expected.to_pylist())
    else:
        assert array.equals(expected)


def ints(values):
    return np.array(values, np.int32)


def rank(value):
    """Sorts as Java does, with NULL lowest."""
    if isinstance(value, float):
        return (2,) if math.isnan(value) else (1, value, math.copysign(1, value))
    return (0,) if value is None else (1, value)


# Rows and gather


@pytest.mark.parametrize(
    "kind",
    [pa.large_string(), pa.uint8(), pa.decimal256(40), pa.dictionary(pa.int8(), pa.string())],
    ids=str,
)
def test_rows_refuses_types_that_tables_do_not_store(kind):
    with pytest.raises(TypeError, match="no kernel reads"):
        Rows(pa.record_batch({"c": pa.nulls(1, pa.list_(kind))}))


@every_type
@pytest.mark.parametrize(("size", "count"), [(0, 0), (9, 0), (1, 8), (40, 67)])
def test_take_copies_the_chosen_rows(rng, kind, size, count):
    values = [draw(rng, kind) for _ in range(size)]
    chosen = [rng.randrange(size) for _ in range(count)]
    (taken,) = take(column(rng, kind, values), [1], ints(chosen))
    assert_holds(taken, [values[at] for at in chosen], kind)


def test_take_drops_the_elements_that_lie_under_a_null():
    lists = pa.ListArray.from_arrays([0, 2, 3], [1, 2, 3], mask=pa.array([True, False]))
    (taken,) = take(Rows(pa.record_batch({"c": lists})), [0], ints([0, 1]))
    assert (taken.to_pylist(), taken.values.to_pylist()) == ([None, [3]], [3])


@pytest.mark.parametrize(("number", "position"), [(0, -1), (0, 2), (1, 0), (-1, 0)])
def test_take_refuses_what_is_out_of_range(number, position):
    with pytest.raises(IndexError):
        take(Rows(pa.record_batch({"c": [1, 2]})), [number], ints([position]))


def test_take_refuses_a_result_that_would_overflow_its_offsets():
    with pytest.raises(TooLarge):
        take(Rows(pa.record_batch({"c": [bytes(1 << 20)]})), [0], ints([0] * 5000))


# Keys and indexes


def keys_of(rng, kinds, rows, mask=2**64 - 1, key=(0, 1)):
    view = Rows(batch(rng, kinds, rows))
    return Keys(view, key, hash_keys(view, key, 1, 7) & np.uint64(mask))


def draw_keys(rng, kind, count):
    firsts = [draw(rng, kind) for _ in range(12)]
    return [(rng.choice(firsts), rng.choice(["", "x", None])) for _ in range(count)]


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


def stored_bytes(value, kind):
    if value is None or kind in BYTES:
        return value.encode() if isinstance(value, str) else value
    return pa.array([value], kind).buffers()[1].to_pybytes()[: max(kind.bit_width // 8, 1)]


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


# Buckets

ZERO = "0000000000000000"
MOMENT = datetime(2026, 1, 2, 3, 4, 5, 678901)
LONG_DECIMAL = pa.scalar(Decimal("-12.34"), pa.decimal128(20, 2))
PAIMON_ROWS = [  # as pypaimon computes them
    ([1], f"{ZERO} 0100000000000000", 1465514398),
    ([pa.scalar(-1, pa.int32())], f"{ZERO} ffffffff00000000", 1133687267),
    (["abc"], f"{ZERO} 6162630000000083", -101922419),
    (["abcdefgh"], f"{ZERO} 0800000010000000 6162636465666768", -843760178),
    (
        [7, "héllo wörld"],
        f"{ZERO} 0700000000000000 0d00000018000000 68c3a96c6c6f2077 c3b6726c64000000",
        497985300,
    ),
    (
        [pa.scalar(None, pa.string()), pa.scalar(5, pa.int32())],
        f"0001000000000000 {ZERO} 0500000000000000",
        1401948696,
    ),
    ([MOMENT], f"{ZERO} 88bf0d0010000000 2e8fa97c9b010000", 1653032685),
    ([LONG_DECIMAL], f"{ZERO} 0200000010000000 fb2e000000000000 {ZERO}", 809605724),
]


@pytest.mark.parametrize(("key", "row", "expected"), PAIMON_ROWS)
def test_binary_rows_and_their_hashes_are_those_of_paimon(key, row, expected):
    encoded = binary_rows(Rows(pa.record_batch({str(at): [v] for at, v in enumerate(key)})))
    assert encoded.to_pylist() == [bytes.fromhex(row)]
    assert murmur3(Rows(pa.record_batch({"row": encoded})), 0, 42).tolist() == [expected]


def plain_field(value, kind, offset):
    """A BinaryRow field's slot and variable part."""
    if pa.types.is_decimal(kind) and kind.precision > 18:
        number = int.from_bytes(stored_bytes(value, kind) or b"", "little", signed=True)
        size = 0 if value is None else max(number, ~number).bit_length() // 8 + 1
        data = number.to_bytes(size, "big", signed=True)
        return struct.pack("<II", size, offset), data.ljust(16, b"\0")
    if pa.types.is_timestamp(kind) and kind.unit != "ms":
        millis, nanos = divmod((value or 0) * {"us": 1000, "ns": 1}[kind.unit], 10**6)
        return struct.pack("<II", nanos, offset), struct.pack("<q", millis)
    data = stored_bytes(value, kind) or b""
    if value is None or kind not in BYTES:
        return data[:8].ljust(8, b"\0"), b""
    if len(data) < 8:
        return data.ljust(7, b"\0") + bytes([0x80 | len(data)]), b""
    return struct.pack("<II", len(data), offset), data + bytes(-len(data) % 8)


def plain_binary_row(row, kinds):
    nulls = sum(1 << at + 8 for at, value in enumerate(row) if value is None)
    header, slots, rest = nulls.to_bytes((len(row) + 71) // 64 * 8, "little"), b"", b""
    for value, kind in zip(row, kinds, strict=True):
        slot, data = plain_field(value, kind, len(header) + 8 * len(row) + len(rest))
        slots, rest = slots + slot, rest + data
    return header + slots + rest


@pytest.mark.parametrize("width", [1, 18, 56, 57, 130])
@pytest.mark.parametrize("size", [0, 25])
def test_binary_rows_lay_out_every_scalar_at_any_width(rng, width, size):
    kinds = (rng.sample(SCALARS, len(SCALARS)) * 8)[:width]
    rows = [[draw(rng, kind) for kind in kinds] for _ in range(size)]
    expected = [plain_binary_row(row, kinds) for row in rows]
    assert_holds(binary_rows(Rows(batch(rng, kinds, rows))), expected, pa.binary())


@pytest.mark.parametrize(
    ("value", "seed", "expected"),
    [
        (b"", 1, 0x514E28B7),
        (b"a", 0x9747B28C, 0x7FA09EA6),
        (b"ab", 0x9747B28C, 0x74875592),
        (b"abc", 0x9747B28C, 0xC84A62DD),
        (b"abcd", 0x9747B28C, 0xF0478627),
        ("iceberg", 0, 1210000089),
        (34, 0, 2017239379),
    ],
)
def test_murmur3_gives_the_known_hashes_for_every_tail_length(rng, value, seed, expected):
    hashes = murmur3(column(rng, pa.scalar(value).type, [value]), 1, seed)
    assert hashes.view(np.uint32).tolist() == [expected]


# Fold and changes

KEYS, FIRST = 5, 6
ACTIONS = [fold.KEEP, *[fold.ADD] * 4, fold.ADD_LATE, fold.RETRACT, fold.CLEAR, fold.SET]


def draw_chain(rng, size):
    key_of = ints([rng.randrange(KEYS) for _ in range(size)])
    chain = fold.Chain(fold.link(key_of, KEYS, FIRST)[0], FIRST)
    return chain, np.array(rng.choices(ACTIONS, k=size), np.uint8)


def plain_fold(chain, stored, step):
    """Each version's state, where `step(record, state)` gives the state after a record."""
    states = list(stored)
    for record, previous in enumerate(chain.previous):
        states.append(step(record, states[previous]))
    return states


@pytest.mark.parametrize("size", [0, 3, 50])
def test_link_chains_each_record_to_the_last_of_its_key(rng, size):
    key_of, last, previous = rng.choices(range(KEYS), k=size), list(range(1, FIRST)), []
    for record, key in enumerate(key_of):
        previous.append(last[key])
        last[key] = FIRST + record
    assert [part.tolist() for part in fold.link(ints(key_of), KEYS, FIRST)] == [previous, last]


def plain_choice(rule, action, values, held, new):
    if action in (fold.ADD, fold.ADD_LATE):
        pair = [held, new] if action == fold.ADD else [new, held]
        present = [version for version in pair if values[version] is not None]
        if rule == fold.LAST or not present:
            return pair[-1] if rule == fold.LAST else held
        if rule in (fold.MAX, fold.MIN):
            best = max if rule == fold.MAX else min
            return best(sorted(present), key=lambda version: rank(values[version]))
        return present[-1 if rule == fold.LAST_NON_NULL else 0]
    retracts = action == fold.RETRACT and (rule == fold.LAST or values[new] is not None)
    return 0 if retracts or action == fold.CLEAR else new if action == fold.SET else held


@every_type
@pytest.mark.parametrize("size", [0, 150])
def test_choose_and_follow_pick_the_version_that_the_rule_names(rng, kind, size):
    chain, actions = draw_chain(rng, size)
    values = [None] + [draw(rng, kind) for _ in range(KEYS + size)]

    def expected(rule):
        def step(record, held):
            return plain_choice(rule, actions[record], values, held, FIRST + record)

        return plain_fold(chain, range(FIRST), step)

    assert chain.follow(actions).tolist() == expected(fold.LAST)
    ordered = [fold.MAX, fold.MIN] if kind in SCALARS else []
    for rule in (fold.LAST, fold.LAST_NON_NULL, fold.FIRST_NON_NULL, *ordered):
        assert chain.choose(actions, column(rng, kind, values), 1, rule).tolist() == expected(rule)


@every_scalar
@pytest.mark.parametrize(("size", "descending"), [(0, False), (120, False), (120, True)])
def test_contest_keeps_the_highest_tuple_of_each_group(rng, kind, size, descending):
    chain, groups, won = draw_chain(rng, size)[0], [[0, 1], [1]], []
    rows = [(None, None), *draw_keys(rng, kind, KEYS + size)]
    ways = [fold.ABSTAINS, *[fold.COMPETES] * 6, fold.ERASES, fold.PROBES]
    entries = np.array([rng.choices(ways, k=size) for _ in groups], np.uint8)

    def wins(group, new, held):
        for a, b in ((rows[new][at], rows[held][at]) for at in group):
            if rank(a) != rank(b):
                return (rank(a) > rank(b)) != (descending and None not in (a, b))
        return True

    def step(record, holders):
        new, lines = FIRST + record, list(zip(groups, entries[:, record], holders, strict=True))
        won.append([way != fold.ABSTAINS and wins(group, new, held) for group, way, held in lines])
        results = [(way, held, win) for (_, way, held), win in zip(lines, won[-1], strict=True)]
        if any(win and way == fold.ERASES for way, _, win in results):
            return [0, 0]
        return [new if win and way != fold.PROBES else held for way, held, win in results]

    expected = plain_fold(chain, [[version] * 2 for version in range(FIRST)], step)
    view = Rows(batch(rng, [kind, pa.string()], rows))
    holders, winners = chain.contest(entries, view, groups, descending)
    assert (holders.T.tolist(), winners.T.tolist()) == (expected, won)


def plain_total(action, total, value, product):
    if action in (fold.CLEAR, fold.SET):
        return value if action == fold.SET else None
    if action == fold.KEEP or value is None:
        return total
    if action != fold.RETRACT:
        return value if total is None else total * value if product else total + value
    if total is None:
        return None if product else -value
    return type(total)(total / value) if product else total - value


@pytest.mark.parametrize(
    ("kind", "product"), [(k, False) for k in NUMBERS] + [(k, True) for k in NUMBERS[:6]], ids=str
)
@pytest.mark.parametrize("size", [0, 100])
def test_accumulate_gives_the_running_total(rng, kind, product, size):
    chain, actions = draw_chain(rng, size)
    number = int if kind in INTEGERS else float if pa.types.is_floating(kind) else Decimal
    choices = [None, *map(number, ["1", "-1", "1", "2", "-2"])]
    values = [None, *rng.choices(choices, k=KEYS + size)]

    def step(record, total):
        return plain_total(actions[record], total, values[FIRST + record], product)

    totals = chain.accumulate(actions, column(rng, kind, values), 1, product)
    assert_holds(totals, plain_fold(chain, values[:FIRST], step), kind)


@pytest.mark.parametrize(
    ("kind", "values", "action", "product"),
    [
        *[(k, [2 ** (k.bit_width - 1) - 2, 1, 1], fold.ADD, False) for k in INTEGERS],
        *[(k, [1 - 2 ** (k.bit_width - 1), 1, 1], fold.RETRACT, False) for k in INTEGERS],
        (pa.int64(), [2**62, -2, -(2**63)], fold.ADD, True),
        (pa.int64(), [-(2**63), 1, -1], fold.RETRACT, True),
        (pa.int32(), [6, 2, 0], fold.RETRACT, True),
        (pa.decimal128(3), [-998, -1, -1], fold.ADD, False),
        (pa.decimal128(38), [10**38 - 2, 1, 10**38 - 1], fold.ADD, False),
    ],
    ids=str,
)
def test_accumulate_names_the_record_that_leaves_the_range(rng, kind, values, action, product):
    actions, rows = np.full(2, action, np.uint8), column(rng, kind, [None, *values])
    with pytest.raises(fold.StepError) as failure:
        fold.Chain(ints([1, 2]), 2).accumulate(actions, rows, 1, product)
    assert failure.value.args == (1,)


def test_chains_refuse_versions_that_do_not_exist_yet():
    with pytest.raises(IndexError):
        fold.link(ints([2]), 2, 3)
    with pytest.raises(IndexError):
        fold.Chain(ints([1, 3]), 2)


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
