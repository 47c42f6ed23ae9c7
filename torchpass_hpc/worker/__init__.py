"""One rank's process under an agent: it takes snapshots, pauses, recovers, and takes another's place."""
