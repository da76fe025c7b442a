"""The byte formats of the Fluss protocol, as pure functions of a table's definition.

Whatever reads a client's bytes raises InvalidError if they are not sound.
"""

from forebay.server.fluss.formats.batch import NO_WRITER, Batch
from forebay.server.fluss.formats.descriptor import (
    check_options,
    decode_descriptor,
    encode_descriptor,
    encode_schema,
)
from forebay.server.fluss.formats.keys import decode_keys, encode_keys
from forebay.server.fluss.formats.kv import decode_kv_batch, encode_value_batch, encode_values
from forebay.server.fluss.formats.log import decode_log_batch, encode_log_batch
from forebay.server.fluss.formats.types import decode_type

__all__ = [
    "NO_WRITER",
    "Batch",
    "check_options",
    "decode_descriptor",
    "decode_keys",
    "decode_kv_batch",
    "decode_log_batch",
    "decode_type",
    "encode_descriptor",
    "encode_keys",
    "encode_log_batch",
    "encode_schema",
    "encode_value_batch",
    "encode_values",
]
