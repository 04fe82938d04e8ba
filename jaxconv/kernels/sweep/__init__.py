"""The kernel that runs an epilogue on an array, with no convolution."""
