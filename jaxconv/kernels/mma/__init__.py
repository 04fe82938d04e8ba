"""Tensor cores on every GPU since Turing, for any channel count: an implicit GEMM on cp.async and mma.sync."""
