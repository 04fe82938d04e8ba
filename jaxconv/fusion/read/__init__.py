"""Stage 1: each lax convolution becomes one of our three passes."""
