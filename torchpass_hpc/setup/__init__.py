"""Makes a replacement's set-up come out as the original's did. Nothing here imports torch."""
