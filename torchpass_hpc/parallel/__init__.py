"""What each kind of parallelism needs after a swap."""
