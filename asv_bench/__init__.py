"""Benchmarks of cupyloss. Run ``python -m asv_bench --help``, or read docs/benchmarks.md."""
