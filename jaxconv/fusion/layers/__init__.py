"""`fused_conv` and our Flax layers: plain JAX that the fuser fuses, with `accelerate` around it or without."""
