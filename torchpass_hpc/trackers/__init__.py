"""Makes experiment trackers go on as one run in a new process, with each step logged once."""
