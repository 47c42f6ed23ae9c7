"""The agent's part that holds snapshots, copies them to a peer and stores them on disk."""
