"""Rewrites a whole jaxpr, so that its lax convolutions run on our kernels. Each stage is one file."""
