"""The two parts of `python -m jaxconv`."""
