"""The registry of layouts by name. Built-in layouts are imported lazily, so that `--help` stays fast."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

from mlx_cot.layouts.options import DatasetOptions, DialogueOptions, FlatOptions, FrameOptions

if TYPE_CHECKING:
    from mlx_cot.layouts.base import Layout

DEFAULT_LAYOUT = "frames"


class _LazyLayout(NamedTuple):
    module: str
    attribute: str
    options: type[DatasetOptions]


_LAYOUTS: dict[str, Layout | _LazyLayout] = {
    "frames": _LazyLayout("frames", "FRAMES", FrameOptions),
    "delay": _LazyLayout("frames", "DELAY", FrameOptions),
    "flat": _LazyLayout("flat", "FLAT", FlatOptions),
    "dialogue": _LazyLayout("dialogue", "DIALOGUE", DialogueOptions),
}


def register_layout(layout: Layout) -> None:
    """Register `layout` under its name, for saved specs and commands. It replaces an earlier custom layout."""
    if isinstance(layout, type):
        raise TypeError(f"register_layout takes an instance: write {layout.__name__}()")
    if isinstance(_LAYOUTS.get(layout.name), _LazyLayout):
        raise ValueError(f"the layout {layout.name!r} is built in: choose another name")
    _LAYOUTS[layout.name] = layout


def find_layout(name: str) -> Layout:
    """Return the layout registered as `name`. Raises ValueError if there is none."""
    if name not in _LAYOUTS:
        raise ValueError(f"unknown layout {name!r}: choose {', '.join(_LAYOUTS)}, or call register_layout first")
    entry = _LAYOUTS[name]
    if isinstance(entry, _LazyLayout):
        return getattr(importlib.import_module(f"mlx_cot.layouts.{entry.module}"), entry.attribute)
    return entry


def get_layout_options() -> dict[str, type[DatasetOptions]]:
    """Return each layout's options class, by name."""
    return {name: entry.options for name, entry in _LAYOUTS.items()}
