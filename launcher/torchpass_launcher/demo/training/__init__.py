"""The demo's training script: ordinary DDP, with the library's few lines."""
