"""Runs that write figures and tables: the demo and the papers' experiments."""
