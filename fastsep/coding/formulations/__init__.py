"""The forms of the problem that `encode` solves, one in each file."""
