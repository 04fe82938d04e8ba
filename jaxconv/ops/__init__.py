"""The JAX primitives, their rules and their lowerings."""
