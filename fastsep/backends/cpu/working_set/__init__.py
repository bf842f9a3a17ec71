"""Sparse codes in tiles: the scan, coordinate descent and the gradient in the filters."""
