"""The `boxwright` command, the packages that do its work, and `open_model`."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from boxwright_tools.opened_model import open_model
else:

    def __getattr__(name: str) -> object:
        """Every command imports this package, and most need none of the backend."""
        if name in __all__:
            return getattr(importlib.import_module(f"{__name__}.opened_model"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = ["open_model"]
