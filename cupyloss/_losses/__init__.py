"""One module for a loss or a small family: its signature, docstring and NumPy maths."""
