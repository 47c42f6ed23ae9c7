"""The agent's part that starts, watches and stops the node's workers."""
