"""The family that generates a think block and then one utterance, for the flat, frames and delay layouts."""

from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.datasets.batch import EMPTY_CODE, NO_WORD, Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import warn_at_caller
from mlx_cot.generation.decode import (
    Arrays,
    DecodeBatch,
    FrameDecoder,
    Position,
    SequenceState,
    StepProbabilities,
)
from mlx_cot.generation.reasoning import ReasoningDecoder
from mlx_cot.generation.stopping import StoppingCriteria, compute_frame_limits
from mlx_cot.generation.word_alignment import FixedWordAlignment, PredictedWordAlignment
from mlx_cot.layouts.frames import revert_delay
from mlx_cot.layouts.plans import build_plan_schedule, stack_plan_bins
from mlx_cot.layouts.sequence import STOP_SIZE, encode_prompt
from mlx_cot.models.autoregressive import AutoregressiveConfig, AutoregressiveModel
from mlx_cot.models.base import GenerationConfig, GenerationRequest, ReasoningBlock
from mlx_cot.nn.conditioning import (
    ENTRIES_BEGUN,
    WORD_VECTORS,
    PlanInjection,
    PlanJitter,
    ProsodyConditioning,
    SpeakerConditioning,
    WordEmbeddingConditioner,
)
from mlx_cot.nn.cross_entropy import Loss
from mlx_cot.nn.embeddings import CodeEmbedding
from mlx_cot.nn.heads import CodeHeads, CodeSampler, DepthModule, LevelHeads
from mlx_cot.nn.losses import (
    CODE_POSITIONS,
    TEXT_POSITIONS,
    code_loss,
    end_loss,
    find_positions,
    output_loss,
    residual_loss,
    shift_targets,
    weight_rows,
    word_advance_loss,
)
from mlx_cot.tokenization.token_words import TokenWordIndexer
from mlx_cot.tokenization.vocab import Vocab
from mlx_cot.utils import pad_sequence

_WORD_PADDING_MULTIPLE = 32  # limits the number of shapes that a compiled decode step is traced for


class UtteranceModel(AutoregressiveModel):
    """In the frame layouts, `heads` predicts whole frames. In the flat layout, the text head predicts level 0.

    A submodule is None if the layout or the config has no use for it.

    Attributes:
        codes: The code embedding of the frame layouts.
        end: The binary stop head.
        plan: The injection of the current word's prosody bins.
        words: The injection of the current word's text.
        move: The binary word-advance head.
        speaker: The speaker conditioning.
        prosody: The prosody vector conditioning.
    """

    family = "utterance"

    def __init__(self, config: AutoregressiveConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.codes: CodeEmbedding | None = None
        self.end: nn.Linear | None = None
        self.plan: PlanInjection | None = None
        self.words: WordEmbeddingConditioner | None = None
        self.move: nn.Linear | None = None
        self.speaker: SpeakerConditioning | None = None
        self.prosody: ProsodyConditioning | None = None

        width, sizes = self.hidden_size, config.codebook_sizes
        self.is_flat = "codes" not in spec.keys
        if not self.is_flat:
            self.codes = CodeEmbedding(width, sizes)
            self.heads = self._create_frame_heads()
            if spec.delayed or not config.text_on_frames:
                self.end = nn.Linear(width, 2, bias=False)
        elif len(sizes) > 1:
            self.heads = LevelHeads(width, sizes[1:])
        if config.plan:
            self._add_plan_layers()
        if config.speakers:
            self._add_speaker_layers(config.speakers)
        if config.prosody:
            self.prosody = ProsodyConditioning(width)

    @classmethod
    def accepts(cls, spec: Spec) -> bool:
        return isinstance(spec.vocab, Vocab) and ("codes" in spec.keys or "speech_mask" in spec.keys)

    def resize_to_config(self, config: AutoregressiveConfig) -> None:
        super().resize_to_config(config)
        if config.plan and self.plan is None:
            self._add_plan_layers()
        if self.speaker is not None:
            self.speaker.add_speakers(config.speakers)
        elif config.speakers:
            self._add_speaker_layers(config.speakers)

    def _add_plan_layers(self) -> None:
        self.plan = self._create_plan_injection()
        if self.config.word_text:
            self.words = WordEmbeddingConditioner(self.hidden_size, self.spec.vocab)
            self.move = nn.Linear(self.hidden_size, 2, bias=False)
            self._jitter = PlanJitter(self.spec.vocab)

    def _add_speaker_layers(self, speakers: list[int]) -> None:
        self.speaker = self._create_speaker_conditioning(speakers)
        self.speaker.set_speaker_ids(speakers)

    def _create_frame_heads(self) -> CodeHeads:
        width, sizes = self.hidden_size, self.config.codebook_sizes
        return LevelHeads(width, sizes) if self.spec.delayed else DepthModule(width, sizes, **self.config.depth)

    def _create_plan_injection(self) -> PlanInjection:
        return PlanInjection(self.hidden_size)

    def _create_speaker_conditioning(self, speakers: list[int]) -> SpeakerConditioning:
        return SpeakerConditioning(self.hidden_size, speakers)

    # The forward pass

    def __call__(self, batch: Mapping[str, mx.array], key: mx.array | None = None, cache: Any = None) -> mx.array:
        # A dataset's batch has the whole text and plan. A decode step has precomputed word embeddings instead.
        has_whole_plan = "plan_lengths" in batch
        if self.training and self.words is not None and has_whole_plan:
            batch = self._jitter(batch, key)
        ids = batch["input_ids"]
        x = self.backbone.embed(ids)
        schedule = self._get_plan_schedule(batch)
        if self.words is not None:
            word_embeddings = batch.get(WORD_VECTORS)
            if has_whole_plan:
                word_embeddings = self.words.embed_words(batch["word_indices"], x, batch["plan_bins"].shape[1])
            if word_embeddings is not None:
                x = x + self.words(word_embeddings, ids, schedule, batch.get(ENTRIES_BEGUN))
        if not self.is_flat:
            x = x + self._embed_codes(batch["codes"])
        if self.plan is not None and schedule is not None:
            x = x + self.plan(batch["plan_bins"], schedule, key, batch.get("row_ids"))
        if self.prosody is not None and "prosody_vecs" in batch:
            x = x + self.prosody(batch["prosody_vecs"])
        if self.speaker is None or (speaker_ids := self._get_speaker_ids(batch)) is None:
            return self.backbone(x, cache)
        return self.speaker.modulate(self.backbone(x + self.speaker(speaker_ids), cache), speaker_ids)

    def _get_plan_schedule(self, batch: Mapping[str, mx.array]) -> mx.array | None:
        """Return `plan_schedule` with the last word index repeated over trailing frames.

        With `plan_lookahead=1` the last frame holds -1, which would leak the stop label.
        """
        if self.plan is None or "plan_schedule" not in batch:
            return None
        schedule = batch["plan_schedule"]
        if not self._text_head_skips_frames:
            return schedule
        is_trailing_frame = (batch["codes"][..., 0] >= 0) & (schedule < 0)
        return mx.where(is_trailing_frame, mx.cummax(schedule, axis=1), schedule)

    def _embed_codes(self, codes: mx.array) -> mx.array:
        assert self.codes is not None
        return self.codes(codes)

    def _get_speaker_ids(self, batch: Mapping[str, mx.array]) -> mx.array | None:
        return batch.get("speaker_ids")

    # Training

    def prepare_batch(self, batch: Batch, key: mx.array | None = None) -> Batch:
        """Add the positions at which each head has labels, so that `losses` skips the others."""
        has_text_label = np.asarray(batch["loss_weights"])[:, 1:] > 0
        if self.is_flat:
            has_codes = np.asarray(batch["speech_mask"])
        else:
            is_frame = np.asarray(batch["codes"]).max(axis=-1) >= 0
            has_codes = is_frame[:, 1:]
            if self._text_head_skips_frames:
                has_text_label &= ~(is_frame[:, 1:] | is_frame[:, :-1])
        return batch | {TEXT_POSITIONS: find_positions(has_text_label), CODE_POSITIONS: find_positions(has_codes)}

    def losses(self, batch: Mapping[str, mx.array], key: mx.array | None = None) -> dict[str, Loss]:
        hidden = self(batch, key)
        terms = {"text": self._compute_text_loss(hidden, batch)}
        hidden = self.normalize_hidden(hidden).astype(self.head_dtype)
        if self.heads is not None and not self.is_flat:
            terms["codes"] = self._compute_code_loss(hidden, self.heads, batch)
        elif self.heads is not None and "residual_codes" in batch:
            terms["codes"] = residual_loss(hidden, self.heads, batch)
        if self.end is not None:
            terms["end"] = end_loss(hidden, self.end.weight, batch, training=self.training)
        if self.move is not None and "plan_schedule" in batch:
            terms["move"] = word_advance_loss(hidden, self.move.weight, batch, training=self.training)
        return terms

    def warn_about_rows(self, data: Dataset) -> None:
        if self.words is not None and (row_count := data.count_rows_without_word_indices()):
            warn_at_caller(
                f"{row_count:,} of {len(data):,} rows have a plan without one entry for each word of the prompt, "
                "so their frames are not conditioned on their words"
            )

    def set_plan_dropout(self, probability: float) -> None:
        if self.plan is not None:
            self.plan.dropout = probability

    def _compute_text_loss(self, hidden: mx.array, batch: Mapping[str, mx.array]) -> Loss:
        weights = weight_rows(batch["loss_weights"], batch)
        if self._text_head_skips_frames:
            is_frame = (batch["codes"] >= 0).any(axis=-1)
            weights = weights * ~(is_frame | mx.roll(is_frame, 1, axis=1))
        labels = self.backbone.map_token_ids(batch["labels"])
        states, labels, weights = shift_targets(hidden, labels, weights, positions=batch.get(TEXT_POSITIONS))
        return output_loss(states.astype(self._text_head_dtype), self.backbone.text_head, labels, weights)

    def _compute_code_loss(self, hidden: mx.array, heads: CodeHeads, batch: Mapping[str, mx.array]) -> Loss:
        return code_loss(hidden, heads, batch)

    @property
    def _text_head_dtype(self) -> mx.Dtype:
        return self.head_dtype

    @property
    def _text_head_skips_frames(self) -> bool:
        """Whether `end` alone is trained on the labels of frames and of the stop after them."""
        return not self.is_flat and not self.config.text_on_frames

    # Generation

    @property
    def generation_config(self) -> GenerationConfig:
        """If plan injection leaked the stop, read the stop without it, provided that plan dropout trained that case."""
        dropout = self.statistics.plan_dropout
        if not (self.config.plan_leaks_stop and self.spec.plan and self.capabilities.predicts_stop and dropout < 1):
            return GenerationConfig()
        return GenerationConfig(stop_source="model_without_plan" if dropout else "planned_length")

    def create_decoding_strategy(self, compile: bool) -> UtteranceStrategy:
        return UtteranceStrategy(self, compile)

    @property
    def samples_stop_token(self) -> bool:
        return self.is_flat

    def sample_frame(self, hidden: mx.array, sampler: CodeSampler) -> mx.array:
        """In the flat layout, level 0 belongs to the next frame, and the other levels to the frame just fed."""
        if not self.is_flat:
            return super().sample_frame(hidden, sampler)
        vocab = self.spec.vocab
        ids = mx.array([*vocab.speech_ids[: self.code_counts[0]].tolist(), vocab.audio_end_id])
        level_0 = sampler(0, hidden @ self.backbone.text_head(self.backbone.map_token_ids(ids)).T)[:, None]
        if self.heads is None:
            return level_0
        residuals = super().sample_frame(hidden, lambda level, logits: sampler(level + 1, logits))
        return mx.concatenate([level_0, residuals], axis=1)

    def compute_stop_probability(self, hidden: mx.array) -> mx.array:
        if self.end is not None:
            return self._compute_binary_probability(self.end, hidden)
        stop_rows = self.backbone.map_token_ids(mx.array([self.spec.vocab.audio_end_id, self.spec.vocab.eos_id]))
        return mx.softmax(self.compute_text_logits(hidden), axis=-1)[:, stop_rows].sum(axis=-1)

    def compute_word_advance_probability(self, hidden: mx.array) -> mx.array:
        if self.move is None:
            return super().compute_word_advance_probability(hidden)
        return self._compute_binary_probability(self.move, hidden)

    def _compute_binary_probability(self, head: nn.Module, hidden: mx.array) -> mx.array:
        return mx.softmax(head(self.normalize_hidden(hidden)).astype(mx.float32), axis=-1)[:, 1]


class UtteranceStrategy:
    """Decodes each request's think block, then its frames, in one KV cache where possible."""

    def __init__(self, model: UtteranceModel, compile: bool) -> None:
        self._model = model
        self._reasoning_decoder = ReasoningDecoder(model, compile, is_flat=model.is_flat)
        self._frame_decoder = FrameDecoder(model, compile)

    def start_decoding(
        self, requests: Sequence[GenerationRequest], config: GenerationConfig, seeds: Sequence[np.random.SeedSequence]
    ) -> DecodeBatch:
        for request in requests:
            self._count_available_frames(request, ReasoningBlock())  # raises if the text alone fills the context
        # Separate random streams, so that editing a word changes nothing before that word.
        reasoning_rngs, frame_rngs = zip(*(map(np.random.default_rng, seed.spawn(2)) for seed in seeds), strict=True)
        row_inputs = self._build_speaker_inputs(requests) | self._build_word_inputs(requests)
        blocks, session = self._reasoning_decoder.generate_blocks(requests, config, reasoning_rngs, row_inputs)
        sequences = [
            self._create_sequence(request, block, config, rng)
            for request, block, rng in zip(requests, blocks, frame_rngs, strict=True)
        ]

        build_prefix = self._reasoning_decoder.build_prefix
        prefixes = [build_prefix(request.text, block) for request, block in zip(requests, blocks, strict=True)]
        if config.guidance != 1:
            prefixes += [build_prefix("", block) for block in blocks]
            session = None
        if self._model.spec.plan:
            row_inputs |= {"plan_bins": _pad_plan_bins(blocks)}
        return DecodeBatch(self._frame_decoder, config, sequences, prefixes, row_inputs, session)

    def _build_speaker_inputs(self, requests: Sequence[GenerationRequest]) -> Arrays:
        speaker_ids = [-1 if request.speaker is None else request.speaker for request in requests]
        inputs = {"speaker_ids": mx.array(speaker_ids, mx.int32)}
        if self._model.config.prosody:
            inputs["prosody_vecs"] = mx.array(np.array([request.prosody for request in requests], np.float32))
        return inputs

    def _build_word_inputs(self, requests: Sequence[GenerationRequest]) -> Arrays:
        model, vocab = self._model, self._model.spec.vocab
        if model.words is None or not model.spec.plan:
            return {}
        texts = [request.text for request in requests]
        indexer = TokenWordIndexer(vocab.encoder, model.statistics.splits_compounds)
        indices, word_counts = indexer.index_tokens(texts)
        ids = pad_sequence([mx.array(vocab.encode(text)) for text in texts], padding_value=vocab.pad_id)
        word_indices = pad_sequence([mx.array(indices.item(row)) for row in range(len(texts))], padding_value=NO_WORD)
        padded_count = _pad_word_count(int(word_counts.max()))
        embeddings = model.words.embed_words(word_indices, model.backbone.embed(ids), padded_count)
        mx.eval(embeddings)
        return {WORD_VECTORS: embeddings}

    def _create_sequence(
        self, request: GenerationRequest, block: ReasoningBlock, config: GenerationConfig, rng: np.random.Generator
    ) -> SequenceState:
        model = self._model
        limits = compute_frame_limits(model, request, block, config, self._count_available_frames(request, block))
        stopping = StoppingCriteria(config, limits, model.capabilities.predicts_stop)
        sequence_type = FlatSequenceState if model.is_flat else FrameSequenceState
        return sequence_type(model, stopping, rng, block)

    def _count_available_frames(self, request: GenerationRequest, block: ReasoningBlock) -> int:
        """Count the frames that fit in the model's `max_seq_len` after the prompt and `block`."""
        spec, max_seq_len = self._model.spec, self._model.spec.options["max_seq_len"]
        delay = len(self._model.code_counts) - 1 if spec.delayed else 0
        prompt_length = len(encode_prompt(spec.vocab, request.text)) + 1
        frame_count = max_seq_len - prompt_length - delay - STOP_SIZE
        if frame_count < 1:
            raise ValueError(f"the text takes {prompt_length:,} tokens, which leaves no frames in {max_seq_len=}")
        return max(1, frame_count - len(block.ids))


class FrameSequenceState(SequenceState):
    """A sequence in the frames or delay layout, where each step also gives a stop probability."""

    def __init__(
        self, model: UtteranceModel, stopping: StoppingCriteria, rng: np.random.Generator, block: ReasoningBlock
    ) -> None:
        super().__init__(model, stopping, rng, block)
        spec = model.spec
        self._audio_token_id = spec.vocab.audio_start_id
        self._delay = self.level_count - 1 if spec.delayed else 0
        self._lookahead = spec.plan.lookahead if spec.plan else 0
        self._alignment = _create_word_alignment(model, block.durations, stopping.limits.expected_frames)
        self._has_word_starts = isinstance(self._alignment, PredictedWordAlignment)
        self._frame_count: int | None = None  # known once level 0 has ended

    def get_position(self, step: int) -> Position:
        frame = step - 1 + self._lookahead
        is_in_speech = frame >= 0 and (self._frame_count is None or frame < self._frame_count)
        return {
            "input_ids": self._audio_token_id,
            "codes": self.steps[step - 1] if step else [EMPTY_CODE] * self.level_count,
            "plan_schedule": self._alignment.get_word_index(frame) if is_in_speech else NO_WORD,
            ENTRIES_BEGUN: 0,
        }

    def accept_step(self, codes: list[int], probabilities: StepProbabilities) -> None:
        step = len(self.steps)
        if step + self._lookahead:
            self._alignment.update_alignment(probabilities.word_advance)
        if self._frame_count is None and self.stopping.check_stop_probability(
            probabilities.stop, step, self._alignment.has_reached_last_word(step)
        ):
            self._frame_count = step
        if self._frame_count is None or step < self._frame_count + self._delay:
            self._append_step(self._mask_delayed_codes(codes, step) if self._delay else codes)
        self.is_finished = self._frame_count is not None and len(self.steps) == self._frame_count + self._delay
        if self.is_finished and self._has_word_starts:
            self.reasoning_block.starts = self._alignment.list_word_starts()
        if not self.is_finished and (rewind_count := self.stopping.rewind_pause(self._alignment.last_word_start)):
            del self.steps[-rewind_count:]

    @property
    def frames(self) -> np.ndarray:
        return revert_delay(self._stack_steps()) if self._delay else self._stack_steps()

    def _mask_delayed_codes(self, codes: list[int], step: int) -> list[int]:
        """Blank the levels whose frame, `step - level`, is before the start or after the end."""
        end = step + 1 if self._frame_count is None else self._frame_count
        return [code if 0 <= step - level < end else EMPTY_CODE for level, code in enumerate(codes)]


class FlatSequenceState(SequenceState):
    """A sequence in the flat layout. A step samples level 0 or the stop token, and the previous frame's residuals."""

    def __init__(
        self, model: UtteranceModel, stopping: StoppingCriteria, rng: np.random.Generator, block: ReasoningBlock
    ) -> None:
        super().__init__(model, stopping, rng, block)
        self._vocab = model.spec.vocab
        self._stop_token = model.code_counts[0]

    def get_position(self, step: int) -> Position:
        if not step or self.stopped:
            return {"input_ids": self._vocab.audio_start_id}
        return {"input_ids": self._vocab.speech_ids[self.steps[step - 1][0]]}

    def accept_step(self, codes: list[int], probabilities: StepProbabilities) -> None:
        self.is_finished = self.stopping.check_stop_token(codes[0] == self._stop_token, len(self.steps))
        self._append_step(codes)

    @property
    def frames(self) -> np.ndarray:
        steps = self._stack_steps()
        return np.concatenate([steps[:-1, :1], steps[1:, 1:]], axis=1)


def _create_word_alignment(
    model: UtteranceModel, durations: list[int], expected_frames: int | None
) -> FixedWordAlignment:
    if (plan := model.spec.plan) and durations:
        if model.move is not None and model.capabilities.predicts_stop:
            return PredictedWordAlignment(durations)
        if model.statistics.plan_dropout < 1:
            return FixedWordAlignment(build_plan_schedule(durations, expected_frames or 1, plan.schedule_mode))
    return FixedWordAlignment([NO_WORD])


def _pad_word_count(word_count: int) -> int:
    return _WORD_PADDING_MULTIPLE * (word_count // _WORD_PADDING_MULTIPLE + 1)


def _pad_plan_bins(blocks: Sequence[ReasoningBlock]) -> mx.array:
    padded_count = _pad_word_count(max(len(block.plan) for block in blocks))
    bins = np.full((len(blocks), padded_count, 3), NO_WORD, np.int32)
    for row_bins, block in zip(bins, blocks, strict=True):
        if block.plan:
            row_bins[: len(block.plan)] = stack_plan_bins(block.plan)
    return mx.array(bins)
