"""Messages and framing, shared with the launcher. Never imports torch."""
