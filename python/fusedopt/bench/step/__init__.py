"""One optimizer step alone: what is timed, on which shapes, and how its result is checked."""
