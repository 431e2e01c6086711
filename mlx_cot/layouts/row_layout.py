"""`RowLayout`: the base class of custom layouts, which build one row at a time."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mlx_cot.corpus.sources import Source
from mlx_cot.corpus.speech_schema import PROMPT_TEXT, PROSE_TEXT, TAGS_TEXT, TEXTS_PER_ROW
from mlx_cot.datasets.batch import (
    IGNORE_INDEX,
    CollateRequest,
    HostBatch,
    Key,
    SourceRows,
    gather_metadata,
    index_source_rows,
    to_numpy_dtype,
)
from mlx_cot.datasets.spec import Spec
from mlx_cot.datasets.speech_dataset import SpeechCorpus, SpeechDataset
from mlx_cot.layouts.base import Layout
from mlx_cot.layouts.options import RowOptions

_TOKEN_KEYS = ("input_ids", "labels", "loss_weights")
_ROW_KEYS = ("attention_mask", "row_ids", "speaker_ids")  # built by the dataset, not by the layout


class RowSizes(NamedTuple):
    """The token count of each text and the frame count, as arrays over all stored rows."""

    prompt: np.ndarray
    reasoning: np.ndarray
    tags: np.ndarray
    frames: np.ndarray
    levels: int


class StoredRow(NamedTuple):
    """One row's token ids for each text, and its codes."""

    prompt: np.ndarray
    reasoning: np.ndarray
    tags: np.ndarray
    codes: np.ndarray  # frames x levels


class RowLayout(Layout):
    """A custom layout of speech rows. Parsing, caching, padding and batching are provided.

    A subclass sets `name` and implements `lengths`, `build`, `decode`, `regions` and `codes`. docs/extending.md has
    an example.
    """

    options: type[RowOptions] = RowOptions
    has_think_block = False
    codes_are_tokens = False  # True if level 0 is written as `vocab.speech_ids`, so it must fit the vocabulary

    @abstractmethod
    def lengths(self, sizes: RowSizes, options: Any) -> np.ndarray:
        """Return the number of positions that `build` will give each row."""

    @abstractmethod
    def build(self, row: StoredRow, spec: Spec) -> Mapping[str, ArrayLike]:
        """Return one unpadded row: `input_ids`, `labels`, `loss_weights` and the layout's `keys`, positions first."""

    def keys(self, spec: Spec) -> Mapping[str, Key]:
        return {}

    def open(self, source: Source, **options: Any) -> RowDataset:
        return RowDataset(source, self, self.options.from_keywords(options))


class RowDataset(SpeechDataset):
    """The dataset that `RowLayout.open` returns."""

    def __init__(self, source: Source, layout: RowLayout, options: RowOptions) -> None:
        if options.overlong == "truncate":
            raise ValueError(f"the {layout.name} layout cannot truncate rows: use overlong='drop' or 'error'")
        opened = SpeechCorpus(source, options, codes_are_tokens=layout.codes_are_tokens, unused_keys=["plan"])
        opened.validator.raise_errors(opened.strict)
        texts = opened.get_text_sizes()
        sizes = RowSizes(texts.prompt, texts.prose, texts.tags, opened.frames, opened.levels)
        lengths = np.broadcast_to(layout.lengths(sizes, options), opened.frames.shape).astype(np.int32)
        opened.validate_lengths(lengths, opened.validator.valid, options, field="speech_tokens")
        super().__init__(opened, layout, options, metadata={"length": lengths, "frames": opened.frames}, drop_masks={})
        self._layout = layout
        self._layout_keys = [*_TOKEN_KEYS, *layout.keys(self._base_spec)]
        self._warn_about_dropped_data()

    def _build_batches(
        self, source_groups: list[SourceRows[RowDataset]], request: CollateRequest, spec: Spec
    ) -> Iterator[HostBatch]:
        lengths, source_rows = (
            gather_metadata(source_groups, "length", len(request.rows)),
            index_source_rows(source_groups),
        )
        layout_keys = [name for name in spec.keys if name not in (*_ROW_KEYS, *self.options.extra_columns)]
        first_row = 0
        for row_count, width, _ in request.shapes.tolist():
            batch = {"attention_mask": lengths[first_row : first_row + row_count]}
            for name in layout_keys:
                key = spec.keys[name]
                batch[name] = np.full((row_count, width, *key.shape), key.padding, to_numpy_dtype(key.dtype))
            for index in range(row_count):
                if first_row + index in source_rows:
                    source, row = source_rows[first_row + index]
                    for name, array in source._build_row(row).items():
                        batch[name][index, : len(array)] = array
            first_row += row_count
            batch["loss_weights"][batch["labels"] == IGNORE_INDEX] = 0
            yield batch

    def _build_row(self, row: int) -> HostBatch:
        texts = (self.corpus.tokens.item(row * TEXTS_PER_ROW + text) for text in (PROMPT_TEXT, PROSE_TEXT, TAGS_TEXT))
        prompt, reasoning, tags = texts
        codes = self._codes.item(row).reshape(self._metadata["frames"][row], -1)[:, : self.levels].astype(np.int32)
        built = self._layout.build(StoredRow(prompt, reasoning, tags, codes), self._base_spec)
        arrays = {name: np.asarray(array) for name, array in built.items()}
        length, keys = int(self._metadata["length"][row]), self._base_spec.keys
        expected = {name: (length, *keys[name].shape) for name in self._layout_keys}
        shapes = {name: array.shape for name, array in arrays.items()}
        if shapes != expected:
            raise ValueError(
                f"the {self._layout.name} layout built {shapes}, but its keys and lengths specify {expected}"
            )
        return arrays
