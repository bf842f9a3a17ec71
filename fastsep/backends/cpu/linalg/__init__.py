"""Reductions and the linear systems of the filter updates, the chain fit and interpolation."""
