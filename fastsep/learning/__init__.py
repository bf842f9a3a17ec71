"""Dictionary learning: the training data, the constraints on the filters, and the methods."""
