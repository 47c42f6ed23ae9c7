from typing import Any


class Whole(dict[str, Any]):
    pass
