"""Projections onto the filters that each kind of bank allows."""
