"""One launch that casts many small arrays, such as the filters and biases of a model."""
