"""Every type of Fluss with its awkward values, in the form that fluss_java.py takes."""

_SECOND = 10**9
_NOON = 1_700_000_000 * _SECOND


def _integers(bits):
    return [0, 1, -1, 100, 2 ** (bits - 1) - 1, -(2 ** (bits - 1))]


def _instants(digits):
    """Java's log scanner fails on a fraction of a millisecond before 1970, whoever sends it."""
    step = 10 ** (9 - digits)
    return [0, _NOON + _SECOND, _NOON + 123_456_789 // step * step, -86_401 * _SECOND, step]


KEY_TYPES = {
    "BOOLEAN": [True, False],
    "TINYINT": _integers(8),
    "SMALLINT": _integers(16),
    "INT": [*_integers(32), 128, 300],
    "BIGINT": _integers(64),
    "FLOAT": [0.0, 1.5, -2.25, 2.0**100, "Infinity", "NaN"],
    "DOUBLE": [0.0, 0.1, -1e300, 5e-324, "-Infinity", "NaN"],
    "CHAR(3)": ["abc", "x y", "ABC"],
    "STRING": ["", "a", "seven77", "eight888", "żółć 🌊", "long" * 60],
    "BINARY(2)": ["0000", "ff80", "0102"],
    "BYTES": ["", "00", "ff" * 7, "80" * 8, "ab" * 200],
    "DECIMAL(5, 2)": ["0.00", "-0.01", "999.99", "-999.99", "1.28"],
    "DECIMAL(18, 0)": ["0", "9" * 18, "-" + "9" * 18],
    "DECIMAL(38, 10)": ["0.0000000000", "9" * 28 + "." + "9" * 10, "-1.2800000000"],
    "DATE": [0, -1, 19_000, 2_932_896],
    "TIME(0)": [0, 1000, 86_399_000],
    "TIME(3)": [0, 1, 86_399_999],
    "TIME(9)": [0, 1, 86_399_999],
    **{f"TIMESTAMP({n})": _instants(n) for n in (0, 3, 6, 9)},
    **{f"TIMESTAMP({n}) WITH LOCAL TIME ZONE": _instants(n) for n in (0, 3, 6, 9)},
}
NESTED_TYPES = {
    "ARRAY<INT>": [[], [1, None, -3], list(range(40))],
    "ARRAY<BOOLEAN>": [[True, None, False]],
    "ARRAY<STRING>": [[None], ["", "short", "longer than seven"]],
    "ARRAY<DECIMAL(20, 1)>": [["1.5", None, "-1234567890123456789.0"]],
    "ARRAY<TIMESTAMP(6)>": [[_NOON + 1000, None]],
    "ARRAY<ARRAY<DOUBLE>>": [[[], None, [-0.0, None]]],
    "ARRAY<ROW<a INT, b STRING>>": [[[1, "x"], None, [None, None]]],
    "MAP<STRING, BIGINT>": [[], [["a", 1]], [["longer than seven", None]]],
    "MAP<INT, ARRAY<STRING>>": [[[7, ["x", None]]]],
    "ROW<a INT, b STRING>": [[1, "x"], [None, None]],
    "ROW<d DATE, r ROW<n DECIMAL(5, 2), l ARRAY<BYTES>>>": [[3, ["1.50", ["ff"]]], [None, None]],
}
TYPES = KEY_TYPES | NESTED_TYPES
COLUMNS = {f"c{n}": kind for n, kind in enumerate(TYPES)}


def every_value(number):
    """A value for each of `COLUMNS`. A dozen numbers in a row give them all, and NULL."""
    return [[*values, None][number % (len(values) + 1)] for values in TYPES.values()]
