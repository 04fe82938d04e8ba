"""The family that serves every float problem: an implicit GEMM on FMAs."""
