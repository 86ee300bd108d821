"""Planners turn a checked problem into launches. Every tuning number lives in this package."""
