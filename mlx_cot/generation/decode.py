"""The KV-cached decode loop of autoregressive families: one compiled step and one device synchronization per frame.

A family's strategy builds a `SequenceState` and a prefix for each request, and returns them as a `DecodeBatch`.
"""

import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cot.datasets.batch import NO_WORD
from mlx_cot.generation import sampling
from mlx_cot.generation.stopping import StoppingCriteria
from mlx_cot.models.autoregressive import AutoregressiveModel
from mlx_cot.models.base import GenerationConfig, ReasoningBlock
from mlx_cot.nn.caches import CachePositions, make_layer_caches
from mlx_cot.nn.conditioning import WORD_VECTORS

type Arrays = dict[str, mx.array]
type Position = Mapping[str, Any]  # one position of one row: a batch's keys without those two axes
type CacheState = dict[str, Any]  # the arrays of all layers' caches, as a tree that `mx.compile` accepts

_CACHE_BLOCK_SIZE = 128  # the KV cache's capacity is a multiple of this, and a step is traced once per capacity


class StepProbabilities(NamedTuple):
    """The model's predictions besides a step's codes."""

    stop: float  # no frame follows
    word_advance: float  # the next position starts the plan's next word


class SequenceState(ABC):
    """One request in the decode loop. A subclass maps between sampled codes and its layout's positions.

    Attributes:
        steps: The codes sampled at each step so far.
    """

    def __init__(
        self, model: AutoregressiveModel, stopping: StoppingCriteria, rng: np.random.Generator, block: ReasoningBlock
    ) -> None:
        self.stopping = stopping
        self.rng = rng
        self.reasoning_block = block
        self.level_count = len(model.code_counts)
        self.steps: list[list[int]] = []
        self.is_finished = False

    @abstractmethod
    def get_position(self, step: int) -> Position:
        """Return the model's input after `step` steps."""

    @abstractmethod
    def accept_step(self, codes: list[int], probabilities: StepProbabilities) -> None:
        """Record a step's results and update `is_finished`. It may also delete trailing `steps`."""

    @property
    @abstractmethod
    def frames(self) -> np.ndarray:
        """The complete frames so far (frames, levels)."""

    @property
    def final_frames(self) -> np.ndarray:
        frames = self.frames
        return frames if self.is_finished else frames[: len(frames) - self.stopping.count_rewindable_frames()]

    @property
    def stopped(self) -> bool:
        return self.stopping.stopped

    @property
    def problem(self) -> str | None:
        return self.stopping.describe_problem(len(self.frames))

    def _append_step(self, codes: list[int]) -> None:
        self.steps.append(codes)
        self.stopping.record_code(codes[0])

    def _stack_steps(self) -> np.ndarray:
        return np.array(self.steps, np.int32).reshape(-1, self.level_count)


class DecodeBatch:
    """A batch of sequences that advance one frame per `step`.

    The model runs on up to three groups of rows, each with one row per sequence: the sequences themselves, the
    unconditional rows of classifier-free guidance, and, with `stop_source="model_without_plan"`, the stop rows.

    Args:
        decoder: The model's decode step.
        config: The sampling and stopping parameters.
        sequences: One per request.
        prefixes: The positions before `get_position(0)`, for each row of the first two groups.
        row_inputs: The model's inputs that have no position axis, with one row per sequence.
        session: A session that has already processed `prefixes`, which saves the prefill.
    """

    def __init__(
        self,
        decoder: FrameDecoder,
        config: GenerationConfig,
        sequences: Sequence[SequenceState],
        prefixes: Sequence[Sequence[Position]],
        row_inputs: Arrays,
        session: DecodeSession | None = None,
    ) -> None:
        self.sequences = sequences
        self._decoder, self._config, self._prefixes, self._session = decoder, config, prefixes, session
        has_stop_rows = config.stop_source == "model_without_plan"
        row_count = len(prefixes) + has_stop_rows * len(sequences)
        self._sequence_indices = [row % len(sequences) for row in range(row_count)]
        self._row_inputs = {name: array[mx.array(self._sequence_indices)] for name, array in row_inputs.items()}
        if WORD_VECTORS in self._row_inputs:
            self._row_inputs[WORD_VECTORS][len(sequences) : len(prefixes)] = 0  # unconditional rows have no text
        if session and has_stop_rows:
            session.select_rows(self._sequence_indices)

    def step(self) -> None:
        """Sample one step for each unfinished sequence."""
        sequences, config = self.sequences, self._config
        step_counts = [len(sequence.steps) for sequence in sequences]
        self._session = self._session or self._prefill_session()
        positions = [self._get_position(row, step_counts[index]) for row, index in enumerate(self._sequence_indices)]
        is_active = [not sequences[index].is_finished for index in self._sequence_indices]
        arguments = self._build_sampling_inputs(), config.top_k, config.resample_window, len(self._prefixes)
        codes, probabilities = self._session.step(
            self._decoder.step, positions, is_active, self._row_inputs, *arguments
        )
        for sequence, row_codes, pair in zip(sequences, codes.tolist(), probabilities.tolist(), strict=True):
            if not sequence.is_finished:
                sequence.accept_step(row_codes, StepProbabilities(*pair))
        if any(len(sequence.steps) < count for sequence, count in zip(sequences, step_counts, strict=True)):
            self._session = None  # frames were discarded, and a recurrent state cannot be rewound

    def _get_position(self, row: int, step: int) -> Position:
        position = self.sequences[self._sequence_indices[row]].get_position(step)
        return position if row < len(self._prefixes) else {**position, "plan_schedule": NO_WORD}

    def _prefill_session(self) -> DecodeSession:
        """Return a session that has processed each row's prefix, and all its positions except the latest."""
        rows = []
        for row, index in enumerate(self._sequence_indices):
            sequence = self.sequences[index]
            no_word = {"plan_schedule": NO_WORD} if "plan_schedule" in sequence.get_position(0) else {}
            prefix = self._prefixes[row if row < len(self._prefixes) else index]
            frames = [self._get_position(row, step) for step in range(len(sequence.steps))]
            rows.append([{**position, **no_word} for position in prefix] + frames)
        return DecodeSession(self._decoder.model, rows, self._row_inputs)

    def _build_sampling_inputs(self) -> Arrays:
        model, sequences = self._decoder.model, self.sequences
        stop_token = model.code_counts[0] if model.samples_stop_token else None
        bias = np.zeros((len(sequences), model.code_counts[0] + model.samples_stop_token), np.float32)
        for row_bias, sequence in zip(bias, sequences, strict=True):
            row_bias[sequence.stopping.list_banned_codes(stop_token)] = -np.inf
        inputs = sampling.build_sampling_inputs(
            self._config,
            histories=[sequence.steps for sequence in sequences],
            rngs=[sequence.rng for sequence in sequences],
            level_count=len(model.code_counts),
            looping_rows=[row for row, sequence in enumerate(sequences) if sequence.stopping.repetition.is_looping],
        )
        return inputs | {"bias": mx.array(bias), "guidance": mx.array(self._config.guidance, mx.float32)}


class FrameDecoder:
    """The step that samples a frame from `model`. A strategy keeps one, so that all batches share its traces."""

    def __init__(self, model: AutoregressiveModel, compile: bool) -> None:
        self.model = model
        self.step = DecodeStep(model, self._sample_frame, compile)

    def _sample_frame(
        self, hidden: mx.array, inputs: Arrays, top_k: int, resample_window: int, stop_rows_start: int
    ) -> tuple[mx.array, mx.array]:
        """Return each sequence's codes (b k) and `StepProbabilities` (b 2), from the states of all rows."""
        model, sequence_count = self.model, len(inputs["bias"])
        group_count = stop_rows_start // sequence_count
        processors = [sampling.make_guidance_processor(inputs["guidance"])] if group_count > 1 else []
        processors.append(sampling.make_bias_processor(inputs["bias"]))
        sampler = sampling.chain_processors(processors, sampling.make_frame_sampler(inputs, top_k, resample_window))

        # An unconditional row continues with the codes of its conditional row.
        codes = model.sample_frame(
            hidden[:stop_rows_start], lambda level, logits: mx.tile(sampler(level, logits), group_count)
        )[:sequence_count]
        if model.samples_stop_token:
            return codes, mx.zeros((sequence_count, 2))
        stop_states = hidden[stop_rows_start:] if len(hidden) > stop_rows_start else hidden[:sequence_count]
        word_advance = model.compute_word_advance_probability(hidden[:sequence_count])
        return codes, mx.stack([model.compute_stop_probability(stop_states), word_advance], axis=1)


class DecodeStep:
    """Feeds one position per row to `model`, and returns `readout(hidden (b d), *arguments)`.

    `readout` is a method of the step's owner. It is referenced weakly, because a reference cycle would keep the
    model's weights in memory until the next garbage collection.
    """

    def __init__(self, model: AutoregressiveModel, readout: Callable[..., Any], compile: bool) -> None:
        get_readout: Callable[[], Any] = weakref.WeakMethod(readout)

        def run_step(cache: CacheState, batch: Arrays, mask: mx.array, *arguments: Any) -> tuple[Any, CacheState]:
            hidden, cache = _run_model(model, cache, batch, mask)
            return get_readout()(hidden[:, -1], *arguments), cache

        self.run = mx.compile(run_step, inputs=model.state) if compile else run_step


class DecodeSession:
    """The KV and SSM caches of a batch, prefilled with each row's `prefixes`. `row_inputs` have no position axis."""

    def __init__(self, model: AutoregressiveModel, prefixes: Sequence[Sequence[Position]], row_inputs: Arrays) -> None:
        self._is_attention_layer = [not getattr(layer, "recurrent", False) for layer in model.backbone.stack.layers]
        self._length = max(map(len, prefixes))
        block_count = math.ceil((self._length + 1) / _CACHE_BLOCK_SIZE) if any(self._is_attention_layer) else 0
        self._capacity = _CACHE_BLOCK_SIZE * block_count

        # Left padding, so that all rows write their next position to the same slot.
        padded = [[prefix[0]] * (self._length - len(prefix)) + list(prefix) for prefix in prefixes]
        mask = np.arange(self._length) >= self._length - np.array(list(map(len, prefixes)))[:, None]
        empty_cache = _export_cache_state(CachePositions(len(prefixes), self._capacity), [])
        _, self._cache = _run_model(model, empty_cache, _stack_positions(padded) | row_inputs, mx.array(mask.tolist()))
        mx.async_eval(self._cache)

    def step(
        self,
        step: DecodeStep,
        positions: Sequence[Position],
        is_active: Sequence[bool],
        row_inputs: Arrays,
        *arguments: Any,
    ) -> Any:
        """Run `step` on one position per row, leaving inactive rows unchanged. The result evaluates asynchronously."""
        if self._length == self._capacity:
            self._grow_cache()
        self._length += 1
        batch = _stack_positions([[position] for position in positions]) | row_inputs
        result, self._cache = step.run(self._cache, batch, mx.array(np.array(is_active)[:, None]), *arguments)
        mx.async_eval(result, self._cache)
        return result

    def select_rows(self, rows: Sequence[int]) -> None:
        """Keep only the caches of `rows`. A repeated index duplicates its row."""
        indices = mx.array(list(rows))
        self._cache["filled"] = self._cache["filled"][indices]
        self._cache["layers"] = [[array[indices] for array in arrays] for arrays in self._cache["layers"]]

    def _grow_cache(self) -> None:
        added_slots = _CACHE_BLOCK_SIZE * math.ceil(self._capacity / (4 * _CACHE_BLOCK_SIZE))
        self._capacity += added_slots
        self._cache["filled"] = mx.pad(self._cache["filled"], [(0, 0), (0, added_slots)])
        for arrays, is_attention in zip(self._cache["layers"], self._is_attention_layer, strict=True):
            if is_attention:
                arrays[:] = [mx.pad(array, [(0, 0), (0, 0), (0, added_slots), (0, 0)]) for array in arrays]


def _run_model(
    model: AutoregressiveModel, cache: CacheState, batch: Arrays, mask: mx.array
) -> tuple[mx.array, CacheState]:
    """Return the hidden states of `batch` and the updated `cache`. `mask` (b n) is false for padding."""
    positions = CachePositions(*cache["filled"].shape)
    positions.filled, positions.next_slot = cache["filled"], cache["next_slot"]
    positions.advance(mask)
    layer_caches = make_layer_caches(model.backbone.stack, positions)
    for layer_cache, arrays in zip(layer_caches, cache["layers"], strict=False):
        layer_cache.arrays = arrays
    return model(batch, cache=layer_caches), _export_cache_state(positions, layer_caches)


def _export_cache_state(positions: CachePositions, layer_caches: list[Any]) -> CacheState:
    layers = [list(layer_cache.arrays) for layer_cache in layer_caches]
    return {"filled": positions.filled, "next_slot": positions.next_slot, "layers": layers}


def _stack_positions(rows: Sequence[Sequence[Position]]) -> Arrays:
    return {
        key: mx.array(np.array([[position[key] for position in row] for row in rows], np.int32)) for key in rows[0][0]
    }
