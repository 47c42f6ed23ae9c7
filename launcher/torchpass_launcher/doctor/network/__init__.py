"""Examines each node of an allocation, and the network between them."""
