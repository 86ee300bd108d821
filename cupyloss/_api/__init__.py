"""The functions that users call, with their methods, signatures and docstrings."""
