"""Lazy exports for package `__init__` files (PEP 562)."""

import importlib
from collections.abc import Callable, Collection, Mapping
from typing import Any


def create_lazy_exports(
    namespace: dict[str, Any], names_by_module: Mapping[str, Collection[str]], submodules: Collection[str] = ()
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return the `__getattr__` and `__dir__` of a package that imports each export on first access.

    Args:
        namespace: The package's `globals()`.
        names_by_module: The exported names, by defining module relative to `mlx_cot`.
        submodules: Submodules that are accessible as attributes without an import statement.
    """
    package = namespace["__name__"]
    module_by_name = {name: module for module, names in names_by_module.items() for name in names}

    def import_attribute(name: str) -> Any:
        if name in submodules:
            return importlib.import_module(f"{package}.{name}")
        if name not in module_by_name:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        namespace[name] = getattr(importlib.import_module(f"mlx_cot.{module_by_name[name]}"), name)
        return namespace[name]

    return import_attribute, lambda: sorted({*namespace, *module_by_name})
