"""Runs a program with a symbolic batch on chunks of a few fixed sizes, which are fused as any other program is."""
