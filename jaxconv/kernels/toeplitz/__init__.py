"""Depthwise layers whose 2-D filters are too large for FMAs. Each row of the filter becomes a banded matrix."""
