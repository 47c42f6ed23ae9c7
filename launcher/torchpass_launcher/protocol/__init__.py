"""What the agents, the coordinator and the scheduler say to each other."""
