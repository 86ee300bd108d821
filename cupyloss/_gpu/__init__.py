"""Everything that touches CuPy: compiling, memory, streams and launches."""
