"""The public functions. Arguments are checked and normalised here, once."""
