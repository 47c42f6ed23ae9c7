"""A script that only starts an installed package, which trains as it is imported."""

import trainer  # noqa: F401
