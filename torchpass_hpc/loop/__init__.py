"""Step and epoch loops, their boundaries, and the data position."""
