"""Stage 4: decides what is stored, which calls run, and in what order."""
