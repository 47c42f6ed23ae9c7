"""The library inside the training process."""
