"""Aggregate functions on plain Python values. None is NULL, and a map is a list of pairs."""

import operator

from pyroaring import BitMap, BitMap64

from model.arithmetic import calculate
from model.records import Refused
from model.values import bag, compare, identity, rank


class Aggregate:
    """By default NULL input is skipped, the first value is kept as given, and retraction fails."""

    def __init__(self, definition, name):
        self.definition = definition
        self.name = name
        self.arrow = definition.types[name].arrow

    def option(self, suffix, default=None):
        return self.definition.options.get(f"fields.{self.name}.{suffix}", default)

    def listed(self, suffix):
        return self.definition.listed(f"fields.{self.name}.{suffix}")

    def start(self, new):
        """Return the result of a fold's first add."""
        return self.add(None, new)

    def add(self, stored, new):
        if new is None:
            return stored
        return new if stored is None else self.combine(stored, new)

    def add_older(self, stored, new):
        return self.add(self.start(new), stored)

    def retract(self, stored, old):
        raise Refused(f"{self.definition.function(self.name)} cannot retract from {self.name}")

    def comparable(self, value):
        """Return what is promised about a non-NULL result."""
        return identity(value)


class Sum(Aggregate):
    def combine(self, stored, new):
        return calculate(self.arrow, operator.add, stored, new)

    def retract(self, stored, old):
        if old is None:
            return stored
        if stored is None:
            return calculate(self.arrow, operator.neg, old)
        return calculate(self.arrow, operator.sub, stored, old)


class Product(Aggregate):
    def combine(self, stored, new):
        return calculate(self.arrow, operator.mul, stored, new)

    def retract(self, stored, old):
        if stored is None or old is None:
            return stored
        return calculate(self.arrow, operator.truediv, stored, old)


class Max(Aggregate):
    def combine(self, stored, new):
        return max(stored, new, key=rank)


class Min(Aggregate):
    def combine(self, stored, new):
        return min(stored, new, key=rank)


class LastValue(Aggregate):
    def add(self, stored, new):
        return new

    def retract(self, stored, old):
        return None


class LastNonNull(Aggregate):
    def combine(self, stored, new):
        return new

    def retract(self, stored, old):
        return stored if old is None else None


class FirstValue(Aggregate):
    def start(self, new):
        return new

    def add(self, stored, new):
        return stored


class FirstNonNull(Aggregate):
    def combine(self, stored, new):
        return stored


class FlussListagg(Aggregate):
    def combine(self, stored, new):
        return stored + self.option(f"{self.definition.function(self.name)}.delimiter", ",") + new


class PaimonListagg(Aggregate):
    def add(self, stored, new):
        return super().add(stored, new if new and new.strip() else None)

    def combine(self, stored, new):
        delimiter = self.option("list-agg-delimiter", ",")
        if self.option("distinct") != "true":
            return stored + delimiter + new
        pieces = stored.split(delimiter)
        for piece in new.split(delimiter):
            if piece.strip() and piece not in pieces:
                pieces.append(piece)
        return delimiter.join(pieces)


class Bitmap32(Aggregate):
    kind = BitMap

    def combine(self, stored, new):
        return (self.kind.deserialize(stored) | self.kind.deserialize(new)).serialize()

    def comparable(self, value):
        return frozenset(self.kind.deserialize(value))


class Bitmap64(Bitmap32):
    kind = BitMap64


class Collection(Aggregate):
    """Starts from an empty collection, so that the first value obeys the parameters too."""

    def add(self, stored, new):
        return stored if new is None else self.combine(stored or [], new)

    def retract(self, stored, old):
        return stored if stored is None or old is None else self.remove(stored, old)


class Collect(Collection):
    def combine(self, stored, new):
        if self.option("distinct") == "true":
            return list({identity(element): element for element in stored + new}.values())
        return stored + new

    def add_older(self, stored, new):
        return self.add(stored, new)

    def remove(self, stored, old):
        unmatched, kept = list(identity(old)), []
        for element in stored:
            if identity(element) in unmatched:
                unmatched.remove(identity(element))
            else:
                kept.append(element)
        return kept

    def comparable(self, value):
        return bag(value) if self.option("distinct") == "true" else identity(value)


class MergeMap(Collection):
    def combine(self, stored, new):
        return list(dict(stored + new).items())

    def remove(self, stored, old):
        return [(key, value) for key, value in stored if key not in dict(old)]

    def comparable(self, value):
        return bag(value)


class NestedUpdate(Collection):
    """NULL elements are skipped, and NULL is a nested key like any other."""

    def fields(self, element, option):
        return [element[name] for name in self.listed(option)]

    def key(self, element):
        return identity(self.fields(element, "nested-key"))

    def combine(self, stored, new):
        new = [element for element in new if element is not None]
        limit = int(self.option("count-limit", len(stored) + len(new)))
        if not self.option("nested-key"):
            return (stored + new)[:limit]
        by_key = {self.key(element): element for element in stored}
        for element in new:
            key = self.key(element)
            if key in by_key:
                by_key[key] = self.update(by_key[key], element)
            elif len(by_key) < limit:
                by_key[key] = element
        return list(by_key.values())

    def update(self, stored, new):
        sequences = [self.fields(element, "nested-sequence-field") for element in (new, stored)]
        return new if compare(*sequences) >= 0 else stored

    def remove(self, stored, old):
        match = self.key if self.option("nested-key") else identity
        gone = {match(element) for element in old if element is not None}
        return [element for element in stored if match(element) not in gone]

    def comparable(self, value):
        return bag(value) if self.option("nested-key") else identity(value)


class NestedPartialUpdate(NestedUpdate):
    retract = Aggregate.retract

    def update(self, stored, new):
        return stored | {name: value for name, value in new.items() if value is not None}


SHARED = {
    "sum": Sum,
    "product": Product,
    "max": Max,
    "min": Min,
    "last_value": LastValue,
    "bool_and": Min,
    "bool_or": Max,
    "rbm32": Bitmap32,
    "rbm64": Bitmap64,
}
FLUSS = SHARED | {
    "last_value_ignore_nulls": LastNonNull,
    "first_value": FirstNonNull,
    "first_value_ignore_nulls": FirstNonNull,
    "listagg": FlussListagg,
    "string_agg": FlussListagg,
}
PAIMON = SHARED | {
    "last_non_null_value": LastNonNull,
    "first_value": FirstValue,
    "first_non_null_value": FirstNonNull,
    "first_not_null_value": FirstNonNull,
    "listagg": PaimonListagg,
    "collect": Collect,
    "merge_map": MergeMap,
    "nested_update": NestedUpdate,
    "nested_partial_update": NestedPartialUpdate,
}


def aggregate(definition, name):
    """Return a column's function, or None for a plain column."""
    function = definition.function(name)
    return function and (PAIMON if definition.is_paimon else FLUSS)[function](definition, name)
