"""Compile the kernels for GPUs that are not there, and read what the compilers made of them.

``python -m tests.compilers --help`` prints a kernel's registers and the lengths of its loops.
"""
