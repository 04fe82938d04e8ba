"""What `compare` is made of: a timed loop, a profile of it, and a judge of its results."""
