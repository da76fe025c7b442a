"""A folder of tables: its catalog, its open tables, and their background work."""

from forebay.warehouse.warehouse import Warehouse

__all__ = ["Warehouse"]
