"""Stage 5: writes the schedule as equations again."""
