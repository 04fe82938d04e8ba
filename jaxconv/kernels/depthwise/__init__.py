"""Layers with one channel of x in each group, which leave tensor cores nothing to do. Windows slide in registers."""
