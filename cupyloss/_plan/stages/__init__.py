"""The launches that come before or after those of a strategy."""
