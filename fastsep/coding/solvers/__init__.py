"""The algorithms that minimise a coding problem."""
