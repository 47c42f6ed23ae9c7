"""`torchpass verify`: rehearses faults on the user's own script, and compares the results."""
