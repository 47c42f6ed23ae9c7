"""`torchpass demo`. Only `training`, the script that it launches, imports torch."""

from pathlib import Path

PAGE = Path("torchpass-demo.html")
"""Where its report goes by default."""
