"""Approximating a bank by combinations of a few separable filters."""
