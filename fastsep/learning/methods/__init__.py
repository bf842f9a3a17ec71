"""The algorithms that alternate between codes and filters."""
