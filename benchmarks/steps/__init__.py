"""Ten unmodified steps, and the program that times them."""
