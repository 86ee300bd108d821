"""Fused loss functions and their gradients for CuPy."""

__version__ = "0.1.0"
