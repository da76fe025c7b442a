"""Seeded schedules of work and faults, on a disk that loses what was not synced."""
