"""Examples. Run them from the repository root, as `python -m examples.digits`."""
