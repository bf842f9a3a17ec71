"""Correlation and synthesis of dense maps."""
