"""The working set for penalties that add a quadratic term or a group norm to the l1 norm."""
