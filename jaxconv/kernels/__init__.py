"""The kernel families, each with its planning beside its CUDA source, and what they share."""
