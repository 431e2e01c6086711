"""Decoding for the duration-based family: the think block, then the plan, then a known number of frames."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import mlx.core as mx
import numpy as np

from mlx_cot.generation import sampling
from mlx_cot.generation.edits import apply_plan_changes, scale_durations
from mlx_cot.generation.reasoning import count_max_text_tokens, encode_forced_text, parse_think_text
from mlx_cot.generation.requests import get_plan_durations
from mlx_cot.models.base import GenerationConfig, GenerationRequest, ReasoningBlock
from mlx_cot.models.duration_inputs import convert_arrays, encode_frames, pad_rows
from mlx_cot.nn.duration import DURATION, ENERGY, PAUSE, PITCH, TextStates
from mlx_cot.plan import PITCH_BINS, PlanWord, get_duration_bin

if TYPE_CHECKING:
    from mlx_cot.models.duration import DurationModel

_SAMPLED = -2  # a plan field that neither the request nor the model's capabilities fix
_MIN_PROBABILITY_RATIO = 0.01
_ACOUSTIC_GUIDANCE_FRACTION = 0.25  # stronger guidance of the acoustic codebooks devoices the speech


class DurationStrategy:
    def __init__(self, model: DurationModel) -> None:
        self._model = model

    def start_decoding(
        self, requests: Sequence[GenerationRequest], config: GenerationConfig, seeds: Sequence[np.random.SeedSequence]
    ) -> DurationDecoding:
        model = self._model
        # Each stage has its own generator, so that an edit to the plan changes nothing that was sampled before it.
        think_rngs, plan_rngs, frame_rngs = zip(
            *(map(np.random.default_rng, seed.spawn(3)) for seed in seeds), strict=True
        )
        sequences = [model.inputs.split_text(request.text, request.splits_compounds) for request in requests]
        text = model.encode_text(
            convert_arrays(model.inputs.encode_texts(sequences, [request.speaker for request in requests]))
        )

        think_ids = self._sample_think_ids(requests, config, think_rngs, text)
        tokens = pad_rows([model.inputs.map_tokens(ids) for ids in think_ids], -1)
        _, summary = model.summarize_think_block(text, mx.array(tokens))
        plans = self._sample_plans(requests, config, plan_rngs, text.condition_words(summary))

        outputs = []
        for request, ids, plan in zip(requests, think_ids, plans, strict=True):
            block = ReasoningBlock()
            block.reasoning, block.tags = parse_think_text(model, ids[1:])
            if model.capabilities.plan:
                _apply_request_to_plan(request, block, plan)
            else:
                plan[1:, DURATION] = scale_durations(plan[1:, DURATION].tolist(), request.speed)
            plan[:, PAUSE] = scale_durations(plan[:, PAUSE].tolist(), request.speed, minimum=0)
            *block.starts, planned_frames = plan[:, [DURATION, PAUSE]].clip(0).sum(axis=1).cumsum().tolist()
            frame_count = min(planned_frames, config.max_frames or planned_frames)
            outputs.append(DurationSequence(block, frame_count, stopped=frame_count == planned_frames))

        inputs = convert_arrays(encode_frames(sequences, plans))
        text_masks = (1,) if config.guidance == 1 else (1, 0)
        states = [
            model.compute_frame_states(text, summary, inputs | {"text_mask": mx.array(mask)}) for mask in text_masks
        ]
        return DurationDecoding(model, config, outputs, mx.concatenate(states), frame_rngs)

    def _sample_think_ids(
        self,
        requests: Sequence[GenerationRequest],
        config: GenerationConfig,
        rngs: Sequence[np.random.Generator],
        text: TextStates,
    ) -> list[list[int]]:
        """Return each row's <THINK> token, then its prose and tag tokens."""
        model, vocab = self._model, self._model.spec.vocab
        rows, limits = [], []
        for request in requests:
            if request.reasoning is None and not model.config.writes_prose:
                request = replace(request, reasoning="")
            ids, is_open = encode_forced_text(model, request)
            rows.append([vocab.think_start_id, *ids])
            is_open &= model.capabilities.reasoning or model.capabilities.tags
            limits.append(len(rows[-1]) + is_open * count_max_text_tokens(model))

        class_ids = np.array([vocab.think_start_id, *(model.config.tokens or ())])  # class 0 is for unknown tokens
        bias = mx.array(np.where(class_ids == vocab.think_start_id, -np.inf, 0), mx.float32)
        cache, position = model.think.stack.create_cache(), 0
        while any(len(ids) < limit for ids, limit in zip(rows, limits, strict=True)):
            tokens = model.inputs.map_tokens([ids[min(position, len(ids) - 1)] for ids in rows])
            state = model.think.stack.step(model.think.embedding(mx.array(tokens)) + text.context, cache)
            position += 1
            is_sampled = [position == len(ids) < limit for ids, limit in zip(rows, limits, strict=True)]
            uniforms = [
                rng.random(dtype=np.float32) if samples else 0 for rng, samples in zip(rngs, is_sampled, strict=True)
            ]
            classes = _sample_classes(model.think.compute_logits(state) + bias, config, np.array(uniforms))
            for index, token in enumerate(class_ids[np.asarray(classes)].tolist()):
                if is_sampled[index] and token == vocab.think_end_id:
                    limits[index] = 0
                elif is_sampled[index]:
                    rows[index].append(token)
        return rows

    def _sample_plans(
        self,
        requests: Sequence[GenerationRequest],
        config: GenerationConfig,
        rngs: Sequence[np.random.Generator],
        word_states: mx.array,
    ) -> list[np.ndarray]:
        """Return each row's plan (1 + words, 4). The fields that the request sets are kept."""
        fixed_plans = []
        for request in requests:
            plan = np.full((1 + len(request.words), 4), _SAMPLED, np.int32)
            plan[0, :PAUSE] = -1
            if request.plan:
                _write_words(plan, [word for word, _ in request.plan], get_plan_durations(request))
            elif not self._model.capabilities.plan:
                plan[:, [PITCH, ENERGY]] = -1
            fixed_plans.append(plan)
        fixed = np.minimum(pad_rows(fixed_plans, -1), self._model.plan.max_classes)
        uniforms = pad_rows(
            [rng.random(plan.shape, np.float32) for rng, plan in zip(rngs, fixed_plans, strict=True)], 0
        )

        def sample_field(word: int, plan_field: int, logits: mx.array) -> mx.array:
            if plan_field == DURATION:
                logits = mx.where(mx.arange(logits.shape[1]) == 0, -mx.inf, logits)  # a word has at least one frame
            classes = mx.array(fixed[:, word, plan_field])
            return mx.where(
                classes == _SAMPLED, _sample_classes(logits, config, uniforms[:, word, plan_field]), classes
            )

        sampled = np.asarray(self._model.plan.sample_plan(word_states, sample_field))
        return [
            np.where(plan == _SAMPLED, row[: len(plan)], plan) for plan, row in zip(fixed_plans, sampled, strict=True)
        ]


@dataclass
class DurationSequence:
    """One request's output. It ends after `frame_count` frames, which is the whole plan if `stopped`."""

    reasoning_block: ReasoningBlock
    frame_count: int
    stopped: bool
    final_frames: np.ndarray = field(default_factory=lambda: np.empty((0, 0), np.int32))

    @property
    def is_finished(self) -> bool:
        return len(self.final_frames) == self.frame_count

    @property
    def problem(self) -> str | None:
        return (
            None if self.stopped else f"the plan is longer than max_frames={self.frame_count}: the speech is truncated"
        )


class DurationDecoding:
    """Generates all frames in one step. With guidance, `frame_states` (2b n d) repeats each row without its text."""

    def __init__(
        self,
        model: DurationModel,
        config: GenerationConfig,
        sequences: list[DurationSequence],
        frame_states: mx.array,
        rngs: Sequence[np.random.Generator],
    ) -> None:
        self.sequences = sequences
        self._model, self._config, self._rngs = model, config, rngs
        self._frame_states = frame_states[:, : max(sequence.frame_count for sequence in sequences)]
        self._group_count = len(frame_states) // len(sequences)

    def step(self) -> None:
        levels = [self._sample_semantic_codes()]
        if "acoustic" in self._model:
            levels += self._predict_acoustic_codes(levels[0])
        for sequence, codes in zip(self.sequences, np.array(mx.stack(levels, axis=-1)), strict=True):
            sequence.final_frames = codes[: sequence.frame_count]

    def _sample_semantic_codes(self) -> mx.array:
        """Return the codes (b n) of codebook 0, which continue past the end of a shorter sequence."""
        config, decoder, vectors = self._config, self._model.semantic, self._model.codebooks.get_vectors(0)
        processors = [sampling.make_plausibility_processor(_MIN_PROBABILITY_RATIO)] if config.guidance > 1 else []
        if self._group_count > 1:
            processors.append(sampling.make_guidance_processor(mx.array(config.guidance)))
        cache, previous = decoder.stack.create_cache(), mx.zeros((len(self._frame_states), vectors.shape[1]))
        histories: list[list[list[int]]] = [[] for _ in self.sequences]
        for frame in range(self._frame_states.shape[1]):
            logits = decoder.head.compute_logits(decoder.step(self._frame_states[:, frame], previous, cache), vectors)
            inputs = sampling.build_sampling_inputs(config, histories, self._rngs, level_count=1)
            codes = sampling.chain_processors(processors, sampling.make_frame_sampler(inputs, config.top_k))(0, logits)
            previous = vectors[mx.tile(codes, self._group_count)]
            for history, code in zip(histories, np.asarray(codes).tolist(), strict=True):
                history.append([code])
        return mx.array(histories)[..., 0]

    def _predict_acoustic_codes(self, semantic_codes: mx.array) -> list[mx.array]:
        model, repeats = self._model, (self._group_count, 1, 1)
        frame_counts = mx.array([sequence.frame_count for sequence in self.sequences])
        mask = (mx.arange(semantic_codes.shape[1]) < frame_counts[:, None])[..., None].astype(mx.float32)
        vectors = model.codebooks.embed_level(0, semantic_codes)
        states = model.acoustic(self._frame_states, mx.tile(vectors, repeats), mx.tile(mask, repeats))
        if self._group_count > 1:  # the heads are linear in the states
            scale = 1 + _ACOUSTIC_GUIDANCE_FRACTION * (self._config.guidance - 1)
            states = sampling.make_guidance_processor(mx.array(scale))(1, states)
        return model.acoustic.head.predict_codes(model.codebooks, states)


def _apply_request_to_plan(request: GenerationRequest, block: ReasoningBlock, plan: np.ndarray) -> None:
    """Record `plan` in `block`, and apply the request's edits to both."""
    block.durations = plan[1:, DURATION].tolist()
    block.plan = [word for word, _ in request.plan] or [
        PlanWord(None if pitch == PITCH_BINS else pitch, get_duration_bin(duration), energy)
        for pitch, duration, energy, _ in plan[1:].tolist()
    ]
    apply_plan_changes(block, request)
    _write_words(plan, block.plan, block.durations)


def _write_words(plan: np.ndarray, words: Sequence[PlanWord], durations: Sequence[int]) -> None:
    plan[1:, PITCH] = [PITCH_BINS if word.pitch_bin is None else word.pitch_bin for word in words]
    plan[1:, DURATION] = durations
    plan[1:, ENERGY] = [word.energy_bin for word in words]


def _sample_classes(logits: mx.array, config: GenerationConfig, uniforms: np.ndarray) -> mx.array:
    if config.is_greedy:
        return sampling.sample_greedy(logits)
    temperature = mx.full(len(logits), config.temperature[0])
    return sampling.sample_top_k_top_p(
        logits, temperature, config.top_k, mx.array(config.top_p), mx.array(uniforms, mx.float32)
    )
