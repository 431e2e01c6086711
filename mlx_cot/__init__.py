"""Exact, fast MLX batches for training chain-of-thought text-to-speech models."""

import importlib
import os
from typing import TYPE_CHECKING

from mlx_cot.runtime.lazy import create_lazy_exports
from mlx_cot.runtime.version import __version__ as __version__
from mlx_cot.runtime.views import set_display_loader

__all__ = [
    "SAMPLE",
    "Codec",
    "DataError",
    "DataWarning",
    "DialogueDataset",
    "FlatDataset",
    "FrameDataset",
    "Generator",
    "Key",
    "Layout",
    "RealtimeProcessor",
    "Region",
    "RowLayout",
    "Spec",
    "SpeechModel",
    "Trainer",
    "Vocab",
    "build_plan_schedule",
    "iterate_batches",
    "load_model",
    "mix",
    "read_document",
    "register_layout",
    "show",
    "show_run",
]

SAMPLE = os.path.join(os.path.dirname(__file__), "data", "sample.jsonl")

# Imported lazily, so that `--help` and `import mlx_cot.utils` load nothing else.
_NAMES_BY_MODULE = {
    "batching.iterator": ("iterate_batches",),
    "codecs": ("Codec",),
    "datasets.batch": ("Key",),
    "datasets.mixture": ("mix",),
    "datasets.spec": ("Spec",),
    "display": ("show", "show_run"),
    "errors": ("DataError", "DataWarning"),
    "generation.generator": ("Generator",),
    "generation.narration": ("read_document",),
    "layouts.base": ("Layout", "Region"),
    "layouts.dialogue": ("DialogueDataset",),
    "layouts.flat": ("FlatDataset",),
    "layouts.frames": ("FrameDataset",),
    "layouts.plans": ("build_plan_schedule",),
    "layouts.realtime": ("RealtimeProcessor",),
    "layouts.registry": ("register_layout",),
    "layouts.row_layout": ("RowLayout",),
    "models.base": ("SpeechModel",),
    "models.loading": ("load_model",),
    "tokenization.vocab": ("Vocab",),
    "training.trainer": ("Trainer",),
}

if TYPE_CHECKING:
    from mlx_cot.batching.iterator import iterate_batches
    from mlx_cot.codecs import Codec
    from mlx_cot.datasets.batch import Key
    from mlx_cot.datasets.mixture import mix
    from mlx_cot.datasets.spec import Spec
    from mlx_cot.display import show, show_run
    from mlx_cot.errors import DataError, DataWarning
    from mlx_cot.generation.generator import Generator
    from mlx_cot.generation.narration import read_document
    from mlx_cot.layouts.base import Layout, Region
    from mlx_cot.layouts.dialogue import DialogueDataset
    from mlx_cot.layouts.flat import FlatDataset
    from mlx_cot.layouts.frames import FrameDataset
    from mlx_cot.layouts.plans import build_plan_schedule
    from mlx_cot.layouts.realtime import RealtimeProcessor
    from mlx_cot.layouts.registry import register_layout
    from mlx_cot.layouts.row_layout import RowLayout
    from mlx_cot.models.base import SpeechModel
    from mlx_cot.models.loading import load_model
    from mlx_cot.tokenization.vocab import Vocab
    from mlx_cot.training.trainer import Trainer
else:
    __getattr__, __dir__ = create_lazy_exports(globals(), _NAMES_BY_MODULE, ("evaluation", "text", "training", "utils"))

set_display_loader(lambda: importlib.import_module("mlx_cot.display"))
