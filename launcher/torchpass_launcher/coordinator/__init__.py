"""The coordinator's logic: events and time in, actions out. No torch, socket, clock or subprocess."""
