"""The NumPy path: the same results on the CPU, with temporaries bounded by working in blocks."""
