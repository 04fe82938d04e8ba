"""Where the elements of one array lie in another."""
