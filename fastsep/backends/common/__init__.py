"""What every back end and every solver shares: compilation, the duality gap and the schedule."""
