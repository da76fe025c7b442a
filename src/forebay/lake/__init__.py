"""A table's merged rows as a real open lake table, and the work that keeps it so."""
