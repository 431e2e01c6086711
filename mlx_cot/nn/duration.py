"""The layers of the duration-based model. Axes: b rows, s symbols, w words, t think tokens, n frames."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.nn.convolution import ConvolutionStack, Dropout, shift_positions
from mlx_cot.nn.cross_entropy import Loss, cross_entropy, mask_label_weights
from mlx_cot.nn.embeddings import ResizableEmbedding
from mlx_cot.nn.tied_codebooks import AcousticClassifiers, AcousticRegressor, CodebookClassifier
from mlx_cot.plan import ENERGY_BINS, PITCH_BINS

PITCH, DURATION, ENERGY, PAUSE = range(4)  # the fields of a plan entry, in the order of prediction
WORD_FEATURE_COUNT = 3
_SYMBOL_OFFSETS = (-1.5, 0.0, 1.5)  # where a frame reads the symbol states, relative to its own position


class TextStates(NamedTuple):
    """States of `symbols` (b s d) and `words` (b w d), the `speaker` vector (b d), and a `context` (b d) of all."""

    symbols: mx.array
    words: mx.array
    speaker: mx.array
    context: mx.array

    def condition_words(self, summary: mx.array) -> mx.array:
        """Return the plan decoder's inputs (b w d), given the think block's `summary` (b d)."""
        return self.words + (self.speaker + summary)[:, None]


class FrameInputs(NamedTuple):
    """Each frame's fractional symbol index in `positions` (b n), and its `features` (b n f), which are 0 on padding."""

    positions: mx.array
    features: mx.array

    @property
    def mask(self) -> mx.array:
        """(b n 1): the first feature, which is 1 on every frame."""
        return self.features[..., :1]


class SymbolEncoder(nn.Module):
    """Encodes a text's letters or phonemes with non-causal convolutions."""

    def __init__(self, symbol_count: int, width: int, layer_count: int) -> None:
        super().__init__()
        self.embedding = ResizableEmbedding(symbol_count, width, scale=1.0)
        self.stress = ResizableEmbedding(3, width, scale=0.5)
        self.stack = ConvolutionStack(width, [(-2, -1, 0, 1, 2), *[(-1, 0, 1)] * (layer_count - 1)], width)

    def __call__(self, symbols: mx.array, stresses: mx.array, dropout: Dropout | None = None) -> mx.array:
        """Map embedding rows `symbols` (b s), which are -1 on padding, to states (b s d) that are 0 on padding."""
        mask = (symbols >= 0)[..., None].astype(mx.float32)
        x = self.embedding(mx.maximum(symbols, 0)) + self.stress(stresses)
        return self.stack(x, mask, dropout) * mask


class WordEncoder(nn.Module):
    """Summarizes each word's symbols, its punctuation and its neighbors."""

    def __init__(self, symbol_width: int, width: int) -> None:
        super().__init__()
        self.projection = nn.Linear(2 * symbol_width + WORD_FEATURE_COUNT, width, bias=False)
        self.stack = ConvolutionStack(width, [(-2, -1, 0, 1)], width)

    def __call__(self, symbol_states: mx.array, spans: mx.array, features: mx.array) -> mx.array:
        """Return states (b w d) that are 0 on padding, for `spans` (b w 2) that are -1 on padding."""
        index, start, stop = mx.arange(symbol_states.shape[1]), spans[..., :1], spans[..., 1:]
        mean_weights = ((index >= start) & (index < stop)) / mx.maximum(stop - start, 1)
        separators = (index == stop).astype(mx.float32)
        x = mx.concatenate([mean_weights @ symbol_states, separators @ symbol_states, features], axis=-1)
        mask = (stop >= 0).astype(mx.float32)
        return self.stack(self.projection(x), mask) * mask


class ThinkDecoder(nn.Module):
    """A causal language model over the think block's prose and tags. It reads the last 32 tokens."""

    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.embedding = ResizableEmbedding(token_count, width, scale=1.0)
        self.stack = ConvolutionStack(width, [(0, 1, 2, 3), (0, 4, 8, 12), (0, 16)], width)
        self.output = nn.Linear(width, width, bias=False)
        self.summary = nn.Linear(2 * width, width, bias=False)

    def __call__(self, tokens: mx.array, context: mx.array) -> mx.array:
        """Map embedding rows `tokens` (b t), which are -1 on padding, and a `context` (b d) to states (b t d)."""
        return self.stack(self.embedding(mx.maximum(tokens, 0)) + context[:, None])

    def compute_logits(self, states: mx.array) -> mx.array:
        return self.embedding.as_linear(self.output(states) * states.shape[-1] ** -0.5)

    def summarize(self, tokens: mx.array, states: mx.array) -> mx.array:
        """Return a vector (b d) from the mean state, for the prose, and the last state, for the tags."""
        lengths = (tokens >= 0).sum(axis=1, keepdims=True)
        weights = [(tokens >= 0) / mx.maximum(lengths, 1), mx.arange(tokens.shape[1]) == lengths - 1]
        return self.summary((mx.stack(weights, axis=1) @ states).flatten(1))


class PlanDecoder(nn.Module):
    """Predicts each word's pitch bin, duration, energy bin and following pause, autoregressively.

    A plan is (b w 4) classes, with -1 for a field that is absent. Durations and pauses are frame counts below
    `frame_limit`, and pitch class `PITCH_BINS` is an unvoiced word.
    """

    def __init__(self, width: int, frame_limit: int) -> None:
        super().__init__()
        class_counts = (PITCH_BINS + 1, frame_limit, ENERGY_BINS, frame_limit)
        self.max_classes = np.array(class_counts, np.int32) - 1
        self.fields = [ResizableEmbedding(1 + count, width, scale=0.3) for count in class_counts]
        self.previous = nn.Linear(width, width, bias=False)
        self.stack = ConvolutionStack(width, [(0, 1, 2)], width)
        self.field_stack = ConvolutionStack(width, [(0,)], 2 * width)
        self.heads = [nn.Linear(width, count) for count in class_counts]

    def compute_loss(self, word_states: mx.array, plan: mx.array, row_weights: mx.array | None = None) -> Loss:
        """Return the cross-entropy of each of the four fields."""
        vectors = [embedding(plan[..., field] + 1) for field, embedding in enumerate(self.fields)]
        hidden = self.stack(word_states + self.previous(shift_positions(sum(vectors[1:], vectors[0]), 1)))
        losses = []
        for field, head in enumerate(self.heads):
            weights = mask_label_weights(plan[..., field], row_weights=row_weights)
            losses.append(cross_entropy(head(self.field_stack(hidden)), plan[..., field], weights))
            hidden = hidden + vectors[field]
        return sum(losses[1:], losses[0])

    def sample_plan(self, word_states: mx.array, sample: Callable[[int, int, mx.array], mx.array]) -> mx.array:
        """Return a plan (b w 4). `sample(word, field, logits)` selects each class, or -1."""
        cache, entry, classes = self.stack.create_cache(), mx.zeros_like(word_states[:, 0]), []
        for word in range(word_states.shape[1]):
            hidden = self.stack.step(word_states[:, word] + self.previous(entry), cache)
            entry = mx.zeros_like(hidden)
            for field, head in enumerate(self.heads):
                classes.append(sample(word, field, head(self.field_stack(hidden + entry))))
                entry = entry + self.fields[field](classes[-1] + 1)
            mx.async_eval(entry)
        return mx.stack(classes, axis=1).reshape(len(word_states), -1, len(self.heads))


class FrameEncoder(nn.Module):
    """Gives each frame the symbols at its position, its features and the style, with non-causal convolutions."""

    def __init__(self, width: int, layer_count: int, symbol_width: int, feature_count: int) -> None:
        super().__init__()
        self.projection = nn.Linear(len(_SYMBOL_OFFSETS) * symbol_width + feature_count, width, bias=False)
        offsets = [(-1 - layer % 2, 0, 1 + layer % 2) for layer in range(layer_count)]
        self.stack = ConvolutionStack(width, offsets, 3 * width // 2)

    def __call__(
        self, symbol_states: mx.array, style: mx.array, frames: FrameInputs, dropout: Dropout | None = None
    ) -> mx.array:
        """Return states (b n d), from `symbol_states` (b s d) interpolated at each frame and a `style` (b d)."""
        targets = (frames.positions[..., None] + mx.array(_SYMBOL_OFFSETS)).reshape(len(style), -1, 1)
        # A dense product, since the gradient of a gather is slow on a CPU and nondeterministic on Metal.
        weights = mx.maximum(1 - mx.abs(targets - mx.arange(symbol_states.shape[1])), 0)
        symbols = (weights @ symbol_states).reshape(*frames.positions.shape, -1)
        x = self.projection(mx.concatenate([symbols, frames.features], axis=-1)) + style[:, None]
        return self.stack(x, frames.mask, dropout)


class SemanticDecoder(nn.Module):
    """Predicts codebook 0 autoregressively. It is the only module that generation runs once for each frame."""

    def __init__(self, width: int, layer_count: int, codebook_size: int, rank: int) -> None:
        super().__init__()
        self.history = nn.Linear(rank, width, bias=False)
        self.history.weight *= 0.4
        offsets = [(0, 1, 2 + layer) for layer in range(layer_count)]
        self.stack = ConvolutionStack(width, [*offsets, (0,)], 3 * width // 2)
        self.head = CodebookClassifier(width, codebook_size, rank)

    def __call__(self, frame_states: mx.array, previous_vectors: mx.array, dropout: Dropout | None = None) -> mx.array:
        """Return the states (b n d) for `head`, given the vector (b n r) of each frame's previous code."""
        return self.stack(frame_states + self.history(previous_vectors), None, dropout)

    def step(self, frame_state: mx.array, previous_vector: mx.array, cache: list[list[mx.array]]) -> mx.array:
        return self.stack.step(frame_state + self.history(previous_vector), cache)


class AcousticDecoder(nn.Module):
    """Predicts the other codebooks of all frames at once, given codebook 0 of the frames on both sides."""

    def __init__(self, width: int, layer_count: int, codebook_sizes: Sequence[int], rank: int, is_tied: bool) -> None:
        super().__init__()
        self.semantic = nn.Linear(rank, width, bias=False)
        self.stack = ConvolutionStack(width, [(-1, 0, 1)] * layer_count, 3 * width // 2)
        self.head = AcousticRegressor(width, rank) if is_tied else AcousticClassifiers(width, codebook_sizes, rank)

    def __call__(
        self, frame_states: mx.array, semantic_vectors: mx.array, mask: mx.array, dropout: Dropout | None = None
    ) -> mx.array:
        """Return the states (b n d) for `head`."""
        return self.stack(frame_states + self.semantic(semantic_vectors), mask, dropout)
