"""The PyTorch original's datasets, configured as for its pretrained models."""

import importlib
import sys
from functools import cache
from typing import Any


def import_reference(directory: object, name: str) -> Any:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    return importlib.import_module(name)


@cache
def _load_tokenizer(directory: object) -> Any:
    return import_reference(directory, "tokenizer").load()


def open_original(directory: object, path: object, layout: str, levels: int, dropout: float = 0) -> tuple[Any, Any]:
    """Return the original's dataset for the corpus at `path`, and its collator. `directory` has its source code."""
    tokenizer, registry = _load_tokenizer(directory)
    if layout == "flat":
        flat = import_reference(directory, "dataset")
        rows = flat.MambaCoTTTSDataset(str(path), tokenizer, registry, stage="auto", cfg_dropout=dropout)
        return rows, flat.MambaCoTDataCollator(registry.pad_id, registry, stage="auto")
    frames = import_reference(directory, "delay_dataset")
    frames.NUM_LEVELS = levels
    recipe = {"stage": "auto", "cot_mode": "full", "tag_weight": 1.0, "audio_continue_weight": 0.1}
    rows = frames.DelayMimiDataset(
        str(path), tokenizer, registry, aligned=layout == "frames", cfg_dropout=dropout, **recipe
    )
    return rows, frames.DelayCollator(registry.pad_id)
