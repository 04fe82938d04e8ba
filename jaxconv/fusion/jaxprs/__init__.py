"""Tools for walking, reading and writing jaxprs, which all stages use."""
