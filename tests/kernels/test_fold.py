from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from forebay.kernels import fold
from forebay.kernels.rows import Rows
from kernels.samples import (
    FIRST,
    INTEGERS,
    KEYS,
    NUMBERS,
    SCALARS,
    assert_holds,
    batch,
    column,
    draw,
    draw_chain,
    draw_keys,
    every_scalar,
    every_type,
    ints,
    rank,
)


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
