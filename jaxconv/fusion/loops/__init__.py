"""Fuses the two loops of a differentiated `scan` as one program, which then says what is stacked between them."""
