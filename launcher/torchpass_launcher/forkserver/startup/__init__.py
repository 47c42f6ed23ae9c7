"""Files that the interpreter runs by their path. Nothing imports them from this package."""
