"""Fluss's partial delete, the one rule by which a row's fate depends on its other columns."""

import numpy as np
import pyarrow as pa

from forebay.kernels import Codes, Flags
from forebay.kernels.fold import ADD, CLEAR, KEEP, Chain
from forebay.merge.functions import LAST_VALUE
from forebay.merge.plan import Plan


def partial_deletes(
    plan: Plan, values: pa.RecordBatch, chain: Chain, actions: Codes, omitted: dict[str, Flags]
) -> tuple[Codes, Flags | None]:
    """Turn each delete that leaves a value standing into an add that only erases its columns.

    Returns the actions, and which of them are such erasures.
    """
    left_out = np.sum(list(omitted.values()), axis=0)
    candidates = (actions == CLEAR) & (left_out > 0) & (left_out < len(plan.rules))
    if not candidates.any():
        return actions, None

    # Sets of columns are bit masks. This path is rare, so it goes record by record.
    filled = np.zeros(values.num_rows, object)
    named = np.zeros(chain.size, object)
    nulled_by_null = always = 0
    for number, rule in enumerate(plan.rules):
        bit = 1 << number
        filled[values[rule.name].is_valid().to_numpy(zero_copy_only=False)] |= bit
        named[~omitted.get(rule.name, np.zeros(chain.size, np.bool_))] |= bit
        nulled_by_null |= bit * (rule.function.name == LAST_VALUE.name)
        always |= bit * (rule.name == plan.auto_increment)

    erasures = np.zeros(chain.size, np.bool_)
    for record, previous in enumerate(chain.previous):
        version, before = chain.first + record, filled[previous]
        if actions[record] == ADD:
            filled[version] |= always | before & ~(named[record] & nulled_by_null)
        elif actions[record] == KEEP:
            filled[version] = before
        else:
            filled[version] = before & ~named[record] if candidates[record] else 0
            erasures[record] = filled[version] != 0
    return np.where(erasures, np.uint8(ADD), actions), erasures
