"""Layers with few channels in a group, on one side or on both: stems, heads, and grouped layers such as ResNeXt's.

Gathering their operands tap by tap would move a few bytes at a time. Here a block loads a patch of the source once, as
it lies in memory, and builds mma's fragments from shared memory.
"""
