"""Answers "what is this key's row now".

A tree is an immutable stack of layers, newest first: memtables that index recent log records in
place, then memory-mapped runs ordered by key hash. A key's newest row hides its older ones.
Every stored row starts with a change kind, and a DELETE is a tombstone.
"""

from forebay.state.layout import Layout
from forebay.state.memtable import Memtable
from forebay.state.run import Run
from forebay.state.tree import Layer, Tree, runs_to_merge

__all__ = ["Layer", "Layout", "Memtable", "Run", "Tree", "runs_to_merge"]
