"""One module per operator: its signature, docstring, option checks and NumPy maths."""
