"""The bytes of a snapshot: writes them into shared memory, and reads them back."""
