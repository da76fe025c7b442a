"""Merging is pure: stored rows and records in, new rows and a changelog out.

Both option spellings compile to one `Plan`, which one fold carries out.
"""

from forebay.merge.compile import compile_plan
from forebay.merge.merger import Counters, Merged, merge
from forebay.merge.plan import Plan
from forebay.merge.records import Records, admit

__all__ = ["Counters", "Merged", "Plan", "Records", "admit", "compile_plan", "merge"]
