"""A head owns its output layers, their first values, the rows of its classes, and its decoder."""
