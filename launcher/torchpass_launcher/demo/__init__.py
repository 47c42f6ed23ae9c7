"""`torchpass demo`. Only `training`, the script that it launches, imports torch."""
