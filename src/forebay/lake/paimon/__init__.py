"""Apache Paimon's table format, written directly: a merge-on-read LSM tree per bucket."""

from forebay.lake.paimon.table import PaimonLake

__all__ = ["PaimonLake"]
