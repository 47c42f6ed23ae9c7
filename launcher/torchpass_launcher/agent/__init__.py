"""The process on each node that supervises its workers and holds its snapshots."""
