"""What is known about types and installed packages: which may hold state, and which keep only resources."""
