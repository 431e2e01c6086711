"""The `Layout` interface, and the regions into which views divide a sequence."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import IntEnum
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np

from mlx_cot.corpus.sources import Source
from mlx_cot.datasets.batch import HostBatch, Key
from mlx_cot.layouts.options import DatasetOptions
from mlx_cot.tokenization.vocab import Vocab

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset
    from mlx_cot.datasets.spec import Spec


AUDIO_BOS_MARK, AUDIO_EOS_MARK = -2, -3  # in the result of `Layout.codes`


class Region(IntEnum):
    """The part of a sequence that a position belongs to."""

    PROMPT, THINK, PLAN, AUDIO, STOP, SYSTEM, VOICE, HEADER, USER, ASSISTANT, PADDING, FILLER = range(12)

    @property
    def title(self) -> str:
        return self.name.lower()

    @property
    def color(self) -> str:
        return _REGION_STYLES[self][0]

    @property
    def letter(self) -> str:
        return _REGION_STYLES[self][1]


# The Okabe-Ito palette, which stays distinct under color blindness. Every view names its regions as well.
_REGION_STYLES = {
    Region.PROMPT: ("#56b4e9", "p"),
    Region.THINK: ("#e69f00", "t"),
    Region.PLAN: ("#cc79a7", "P"),
    Region.AUDIO: ("#009e73", "a"),
    Region.STOP: ("#d55e00", "!"),
    Region.SYSTEM: ("#56b4e9", "s"),
    Region.VOICE: ("#cc79a7", "v"),
    Region.HEADER: ("#0072b2", "h"),
    Region.USER: ("#e69f00", "u"),
    Region.ASSISTANT: ("#009e73", "A"),
    Region.PADDING: ("#999999", "."),
    Region.FILLER: ("#999999", "x"),
}


class Layout(ABC):
    """A sequence format: how rows become arrays, and how those arrays are decoded.

    A layout is stateless; its methods get the dataset's `spec`. Their `row` is one row's NumPy arrays, possibly
    right-padded. To write a custom layout, subclass `RowLayout`.
    """

    name: str
    options: type[DatasetOptions]
    vocab_type: Any = Vocab  # has save(directory) and load(directory)
    delayed = False  # True if level k of a frame is delayed by k positions
    has_think_block = True  # True if the report counts think blocks
    implied_options: Mapping[str, Any] = MappingProxyType({})  # the options that `name` implies
    optional_keys: Mapping[str, Key] = MappingProxyType({})  # batch keys that exist only if rows have the data

    @abstractmethod
    def open(self, source: Source, **options: Any) -> Dataset:
        """Open `source` as a dataset of this layout."""

    @abstractmethod
    def keys(self, spec: Spec) -> Mapping[str, Key]:
        """Return the layout's batch keys, in addition to those of `make_common_keys`."""

    @abstractmethod
    def decode(self, row: HostBatch, spec: Spec) -> Any:
        """Recover a row's content from its arrays. The result's `codes` has shape (frames, levels)."""

    @abstractmethod
    def regions(self, row: HostBatch, spec: Spec) -> np.ndarray:
        """Return the `Region` of each unpadded position."""

    @abstractmethod
    def codes(self, row: HostBatch, spec: Spec) -> np.ndarray:
        """Return the (positions, levels) codes for display, with -1 where there is no code."""

    @property
    def title(self) -> str:
        return f"{self.name} layout"

    def select_variant(self, options: Mapping[str, Any]) -> Layout:
        """Return the variant of this layout that `options` select."""
        return self

    def get_vocab_options(self, vocab: Any) -> Mapping[str, Any]:
        """Return the options that `vocab` was created with."""
        return {}

    def get_shared_settings(self, spec: Spec) -> Mapping[str, Any]:
        """Return the options that all datasets of one model must share, because batch values depend on them."""
        return {}

    def are_levels_compatible(self, levels: int, other_levels: int) -> bool:
        """Return whether one model can train on datasets with these two level counts."""
        return levels == other_levels

    def get_code_ranges(self, spec: Spec) -> tuple[int, ...]:
        """Return the number of codec codes of each level, excluding special tokens."""
        return spec.codebook_sizes

    def get_stop_mask(self, row: HostBatch, regions: np.ndarray, spec: Spec) -> np.ndarray:
        """Return a mask, shaped like `labels`, of the stop targets."""
        return regions == Region.STOP

    def get_parallel_text_mask(self, row: HostBatch, regions: np.ndarray, spec: Spec) -> np.ndarray | None:
        """Return a mask of the positions with text beside their codes; None without a text channel."""
        return None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.name == other.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"<{self.name} layout>"
