"""Sockets between nodes: addresses, authenticated connections and state transfer."""
