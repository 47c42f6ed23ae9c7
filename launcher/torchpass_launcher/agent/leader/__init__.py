"""What only the leader does: the agent that has been elected to host the coordinator."""
