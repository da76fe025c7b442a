"""Pre-aggregation, so that a peer meets each key once in a batch."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


def combine(batch: pa.Table) -> pa.Table:
    """One row per key, in key order. This is faster than Arrow's `group_by`."""
    ids = batch["id"].combine_chunks()
    order = (
        pc.sort_indices(ids).to_numpy() if ids.type == pa.string() else np.argsort(ids.to_numpy())
    )
    ids = ids.take(order)
    differs = pc.not_equal(ids[1:], ids[:-1]).to_numpy(zero_copy_only=False)
    starts = np.flatnonzero(np.concatenate([[True], differs]))
    last = np.maximum.reduceat(order, starts)
    columns = [
        ids.take(starts),
        np.add.reduceat(batch["amount"].to_numpy()[order], starts),
        np.maximum.reduceat(batch["peak"].to_numpy()[order], starts),
        batch["label"].take(last),
        batch["stamp"].take(last),
    ]
    return pa.table(columns, schema=batch.schema)
