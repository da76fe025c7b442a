"""Pre-aggregation, so that a peer meets each key once in a batch."""

import numpy as np
import pyarrow as pa


def combine(batch: pa.Table) -> pa.Table:
    """One row per key, in key order. This is faster than Arrow's `group_by`."""
    ids = batch["id"].to_numpy()
    order = np.argsort(ids)
    ids = ids[order]
    starts = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1]]))
    last = np.maximum.reduceat(order, starts)
    columns = [
        ids[starts],
        np.add.reduceat(batch["amount"].to_numpy()[order], starts),
        np.maximum.reduceat(batch["peak"].to_numpy()[order], starts),
        batch["label"].take(last),
        batch["stamp"].take(last),
    ]
    return pa.table(columns, schema=batch.schema)
