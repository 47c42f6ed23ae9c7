"""How the demo gives up."""


class DemoFailed(Exception):
    """It cannot get as far as a comparison. The text is one line that says why."""
