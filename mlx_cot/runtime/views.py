"""The hook through which data objects render themselves without importing `mlx_cot.display`, a higher layer."""

from collections.abc import Callable
from types import ModuleType

_display_loader: Callable[[], ModuleType]


def set_display_loader(loader: Callable[[], ModuleType]) -> None:
    """Register the function that imports the display module. The package root calls this."""
    global _display_loader
    _display_loader = loader


def get_display_module() -> ModuleType:
    """Return the display module, importing it on first use."""
    return _display_loader()
