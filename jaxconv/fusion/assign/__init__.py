"""Stage 3: each pointwise value and each sum goes to the pass that can compute it."""
