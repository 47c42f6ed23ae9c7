"""The state that a script registers, and what its models and optimizers hold beside their `state_dict`."""
