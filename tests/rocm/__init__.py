"""A test double of ROCm, on which CuPy's real wheel for it runs with no card.

``build`` makes the shared libraries that the wheel links to. Each of their functions calls the
method of its name in ``runtime``, which compiles with AMD's compiler and runs the CPU emulator.
``checks`` has the tests, which ``tests/test_rocm.py`` runs in a process of their own.
"""
