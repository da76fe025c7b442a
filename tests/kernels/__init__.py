"""Each Cython kernel against plain Python, on seeded random input."""
