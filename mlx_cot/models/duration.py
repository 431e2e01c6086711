"""The duration-based family, which learns intelligible speech from a few hours of it.

    text -> symbols -> words -> think block (prose, tags) -> plan (pitch, duration, energy, pause) -> frames

The plan's durations fix each frame's position among the symbols of its word, so the model need not learn an
alignment or when to stop. Codes are embedded and predicted through the codec's own codebook vectors: codebook 0
frame by frame, with classifier-free guidance, and then the other codebooks of all frames at once.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlx_cot.codecs import SoundCodec
from mlx_cot.corpus.rows import split_tags
from mlx_cot.datasets.batch import FILLER_ROW, ROW_WEIGHTS, Batch
from mlx_cot.datasets.dataset import Dataset
from mlx_cot.datasets.spec import Spec
from mlx_cot.errors import format_value, warn_at_caller
from mlx_cot.models.base import GenerationConfig, ModelCapabilities, ModelSettings, SpeechModel, append_new_ids
from mlx_cot.models.config import ModelConfig
from mlx_cot.models.duration_decoding import DurationStrategy
from mlx_cot.models.duration_inputs import (
    FEATURE_COUNT,
    DropoutRates,
    InputEncoder,
    add_word_timing,
    convert_arrays,
    sample_dropout,
)
from mlx_cot.nn.conditioning import make_zero_linear
from mlx_cot.nn.convolution import Dropout
from mlx_cot.nn.cross_entropy import Loss, cross_entropy, mask_label_weights
from mlx_cot.nn.duration import (
    AcousticDecoder,
    FrameEncoder,
    FrameInputs,
    PlanDecoder,
    SemanticDecoder,
    SymbolEncoder,
    TextStates,
    ThinkDecoder,
    WordEncoder,
)
from mlx_cot.nn.embeddings import ResizableEmbedding
from mlx_cot.nn.tied_codebooks import Codebooks
from mlx_cot.tokenization.front_end import TextFrontEnd, UnreadableTextError
from mlx_cot.tokenization.symbols import get_script, is_known_character, resolve_phoneme_language
from mlx_cot.tokenization.vocab import Vocab

_SIZES = {
    "tiny": {"width": 64, "layer_count": 1, "symbol_width": 48, "word_width": 32, "codebook_rank": 32},
    "small": {"width": 192, "layer_count": 2, "symbol_width": 160, "word_width": 96, "codebook_rank": 128},
    "base": {"width": 384, "layer_count": 3, "symbol_width": 256, "word_width": 192, "codebook_rank": 128},
    "large": {"width": 768, "layer_count": 6, "symbol_width": 384, "word_width": 256, "codebook_rank": 192},
}
_THINK_WEIGHT = _PLAN_WEIGHT = 0.3
_SEMANTIC_WEIGHT = 2.0
_SCRATCH_EPOCHS, _SCRATCH_STEP_RANGE = 16, (1000, 50_000)
_FINE_TUNING_EPOCHS, _FINE_TUNING_STEP_RANGE = 5, (100, 10_000)
_REFERENCE_STEPS = 3000  # the length of a run whose learning rate is not scaled
_MAX_SEGMENT_SECONDS = 4  # the longest word or pause that the plan decoder predicts
_DEFAULT_FRAME_RATE = 25
_MIN_TIED_SECONDS = 300  # a smaller corpus cannot teach speech, so it does not justify downloading the codec


@dataclass(frozen=True, kw_only=True)
class DurationConfig(ModelConfig):
    """The config of a `DurationModel`. `tokens` holds only the tokens of think blocks.

    Attributes:
        layer_count: The blocks of the frame encoder and of the acoustic decoder. The semantic decoder has half.
        codebook_rank: The number of components kept of each codebook vector.
        is_tied: Whether the codebook vectors are the codec's, and frozen.
        frame_limit: One more than the longest duration or pause of the plan decoder, in frames.
        history_dropout: The probability of hiding the previous frame's code in training.
        text_dropout: The probability of hiding a row's text from its frames in training, which enables guidance.
        phonemes: The espeak-ng language of the text's phonemes; None to read letters.
        scripts: The scripts of the training texts, which are those that a phoneme model reads.
        writes_prose: Whether the latest training rows had prose. If not, none is generated: brief fine-tuning
            leaves only fragments of the base model's.
        symbols: The code point of each row of the symbol embedding, from row 1.
    """

    width: int
    layer_count: int
    symbol_width: int
    symbol_layer_count: int = 4
    word_width: int
    codebook_rank: int
    is_tied: bool
    frame_limit: int
    dropout: float = 0.1
    history_dropout: float = 0.1
    text_dropout: float = 0.1
    phonemes: str | None = None
    scripts: list[str] = field(default_factory=lambda: ["LATIN"])
    writes_prose: bool = True
    symbols: list[int] = field(default_factory=list)


class DurationModel(SpeechModel):
    """Reads batches of the frames layout. A row without word times trains only the think decoder."""

    family = "duration"
    config_type = DurationConfig
    default_backbone = "duration"
    config: DurationConfig

    def __init__(self, config: DurationConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        width, word_width, rank = config.width, config.word_width, config.codebook_rank
        self.speaker = ResizableEmbedding(1 + len(config.speakers), word_width, scale=0.3)
        self.symbols = SymbolEncoder(1 + len(config.symbols), config.symbol_width, config.symbol_layer_count)
        self.words = WordEncoder(config.symbol_width, word_width)
        self.think = ThinkDecoder(1 + len(config.tokens or ()), word_width)
        self.plan = PlanDecoder(word_width, config.frame_limit)
        self.style = make_zero_linear(2 * word_width, width)
        self.codebooks = Codebooks(config.codebook_sizes, rank, config.is_tied)
        self.backbone = FrameEncoder(width, config.layer_count, config.symbol_width, FEATURE_COUNT)
        self.semantic = SemanticDecoder(width, math.ceil(config.layer_count / 2), config.codebook_sizes[0], rank)
        if len(config.codebook_sizes) > 1:
            self.acoustic = AcousticDecoder(width, config.layer_count, config.codebook_sizes, rank, config.is_tied)
        self.resize_to_config(config)

    @classmethod
    def accepts(cls, spec: Spec) -> bool:
        return isinstance(spec.vocab, Vocab) and "codes" in spec.keys and not spec.delayed

    @classmethod
    def is_preferred_for(cls, data: Dataset) -> bool:
        """True if most rows have word start times, as `prepare` writes them."""
        if not cls.accepts(data.spec) or data.spec.options["cfg_dropout"]:
            return False
        indices = _sample_row_indices(data)
        return 2 * sum(bool(data.get_word_starts(index)) for index in indices) > len(indices)

    @classmethod
    def create(cls, data: Dataset, settings: ModelSettings) -> Self:
        spec = data.spec
        if settings.prosody:
            raise ValueError("prosody=True is not supported by backbone='duration': use --backbone transformer")
        frame_rate, vectors = spec.frame_rate or _DEFAULT_FRAME_RATE, None
        if isinstance(spec.codec, SoundCodec) and data.report["frames"] >= _MIN_TIED_SECONDS * frame_rate:
            vectors = spec.codec.load_codebook_vectors(len(settings.codebook_sizes))
        config = DurationConfig(
            codebook_sizes=settings.codebook_sizes,
            speakers=list(spec.speakers),
            is_tied=vectors is not None,
            frame_limit=math.ceil(_MAX_SEGMENT_SECONDS * frame_rate),
            phonemes=resolve_phoneme_language(settings.phonemes, settings.language),
            **_SIZES[settings.name],  # type: ignore[arg-type]
        )
        model = cls(_add_corpus_ids(config, data), spec)
        if vectors is not None:
            model.codebooks.load_codec_vectors(vectors)
        return model

    @classmethod
    def get_default_steps(cls, steps_per_epoch: float, is_fine_tuning: bool) -> int:
        epochs = _FINE_TUNING_EPOCHS if is_fine_tuning else _SCRATCH_EPOCHS
        min_steps, max_steps = _FINE_TUNING_STEP_RANGE if is_fine_tuning else _SCRATCH_STEP_RANGE
        return int(np.clip(epochs * steps_per_epoch, min_steps, max_steps))

    def get_learning_rate_factor(self, total_steps: int) -> float:
        return 1.0 if self.base else float(np.clip((_REFERENCE_STEPS / total_steps) ** 0.3, 0.5, 1.7))

    @property
    def capabilities(self) -> ModelCapabilities:
        return dataclasses.replace(super().capabilities, guidance=True, word_durations=True)

    @property
    def hidden_size(self) -> int:
        return self.config.width

    @property
    def stacks(self) -> dict[str, nn.Module]:
        return {
            f"{name}.stack": self[name].stack
            for name in ("symbols", "backbone", "semantic", "acoustic")
            if name in self
        }

    @property
    def recipe(self) -> dict[str, Any]:
        # Nearly every batch has another frame, symbol or word count, so a compiled step would be traced again.
        recipe = {"compile": False, "cooldown": 0.5, "plan_dropout": 0.0}
        # From scratch, strong weight decay prevents memorizing a few hours of speech. In fine-tuning, a higher rate
        # would forget the pronunciation of the words that the new rows lack.
        return recipe | ({"learning_rate": 0.06 / self.hidden_size} if self.base else {"weight_decay": 0.5})

    @property
    def front_end(self) -> TextFrontEnd:
        config = self.config
        scripts = config.scripts if config.phonemes else None
        is_known = partial(is_known_character, symbols=config.symbols, scripts=scripts)
        front_end = dataclasses.replace(super().front_end, is_known=is_known)
        return dataclasses.replace(front_end, language=config.phonemes) if config.phonemes else front_end

    def validate_words(self, words: Sequence[str]) -> None:
        for word in words if self.config.phonemes else ():
            if phonemes := self.inputs.find_unknown_phonemes(word):
                raise UnreadableTextError(
                    f"the model was not trained on the phonemes {phonemes!r} of {format_value(word)}: "
                    "respell it with --lexicon"
                )

    @property
    def generation_config(self) -> GenerationConfig:
        return GenerationConfig(temperature=(0.0,), top_p=1.0, repetition_penalty=(1.0,), guidance=3.0)

    def create_decoding_strategy(self, compile: bool) -> DurationStrategy:
        return DurationStrategy(self)

    def extend_config(self, spec: Spec, tokens: Iterable[int]) -> ModelConfig:
        return super().extend_config(spec, [])  # `add_corpus_ids` adds the think tokens, which are far fewer

    def add_corpus_ids(self, config: DurationConfig, data: Dataset) -> DurationConfig:
        return _add_corpus_ids(config, data)

    def resize_to_config(self, config: DurationConfig) -> None:
        tokens = config.tokens or []
        tables = (
            (self.speaker, config.speakers),
            (self.symbols.embedding, config.symbols),
            (self.think.embedding, tokens),
        )
        for table, ids in tables:
            table.add_rows(1 + len(ids) - table.rows)
        self.inputs = InputEncoder(self.spec.vocab, config.phonemes, config.symbols, tokens, config.speakers)
        super().resize_to_config(config)

    def add_row_inputs(self, batch: Batch, data: Dataset) -> Batch:
        return add_word_timing(batch, data)

    def prepare_batch(self, batch: Batch, key: mx.array | None = None) -> Batch:
        """Return the inputs of `losses`. With a `key`, they have dropout, and no filler rows unless all are."""
        rows = self.inputs.read_batch(batch)
        if key is not None:
            rows = [row for row in rows if row.row_id != FILLER_ROW] or rows
        inputs = self.inputs.encode_rows(rows)
        if ROW_WEIGHTS in batch:
            inputs[ROW_WEIGHTS] = np.array([row.weight for row in rows], np.float32)
        inputs["plan"] = np.minimum(inputs["plan"], self.plan.max_classes)
        if key is not None:
            rates = DropoutRates(self.config.history_dropout, self.config.text_dropout, self.statistics.plan_dropout)
            sample_dropout(inputs, rows, np.asarray(key).tolist(), rates)
        return convert_arrays(inputs)

    def encode_text(self, inputs: Mapping[str, mx.array]) -> TextStates:
        """Encode the arrays of `InputEncoder.encode_texts`."""
        symbols = self.symbols(inputs["symbols"], inputs["stresses"], self._get_dropout(inputs, "symbol_dropout"))
        words = self.words(symbols, inputs["spans"], inputs["word_features"])
        speaker = self.speaker(inputs["speakers"])
        word_counts = (inputs["spans"][..., 0] >= 0).sum(axis=1, keepdims=True)
        return TextStates(symbols, words, speaker, speaker + words.sum(axis=1) / word_counts)

    def summarize_think_block(self, text: TextStates, tokens: mx.array) -> tuple[mx.array, mx.array]:
        """Return the states (b t d) of think `tokens`, and the summary (b d) that the plan and the frames read."""
        states = self.think(tokens, text.context)
        return states, self.think.summarize(tokens, states)

    def compute_frame_states(self, text: TextStates, summary: mx.array, inputs: Mapping[str, mx.array]) -> mx.array:
        """Return states (b n d) for the arrays of `encode_frames`. Where `text_mask` is 0, they omit the text."""
        style = self.style(mx.concatenate([text.speaker, summary], axis=-1))
        frames = FrameInputs(inputs["positions"], inputs["frame_features"])
        symbols = text.symbols * inputs.get("text_mask", 1)
        return self.backbone(symbols, style, frames, self._get_dropout(inputs, "frame_dropout"))

    def __call__(self, batch: Mapping[str, mx.array]) -> mx.array:
        """Return the states (b n d) of the frames of `batch`, given the true think block and plan."""
        inputs = self.prepare_batch(dict(batch))
        text = self.encode_text(inputs)
        return self.compute_frame_states(text, self.summarize_think_block(text, inputs["think_tokens"])[1], inputs)

    def losses(self, batch: Mapping[str, mx.array], key: mx.array | None = None) -> dict[str, Loss]:
        inputs = batch if "think_tokens" in batch else self.prepare_batch(dict(batch), key)
        text = self.encode_text(inputs)
        think_states, summary = self.summarize_think_block(text, inputs["think_tokens"])
        row_weights = inputs.get(ROW_WEIGHTS)
        think_weights = mask_label_weights(inputs["think_labels"], row_weights=row_weights)
        think_loss = cross_entropy(self.think.compute_logits(think_states), inputs["think_labels"], think_weights)
        plan_loss = self.plan.compute_loss(text.condition_words(summary), inputs["plan"], row_weights)

        frame_states = self.compute_frame_states(text, summary, inputs)
        codes, codebooks = inputs["codes"], self.codebooks
        dropout = self._get_dropout(inputs, "frame_dropout", self.config.layer_count)
        states = self.semantic(frame_states, codebooks.embed_level(0, inputs["previous_codes"]), dropout)
        semantic_loss = self.semantic.head.compute_loss(states, codebooks.get_vectors(0), codes[..., 0], row_weights)
        losses = {
            "text": _THINK_WEIGHT * think_loss,
            "plan": _PLAN_WEIGHT * plan_loss,
            "codes": _SEMANTIC_WEIGHT * semantic_loss,
        }
        if "acoustic" in self:
            mask = (codes[..., :1] >= 0).astype(mx.float32)
            dropout = self._get_dropout(inputs, "frame_dropout", 3 * self.config.layer_count)
            states = self.acoustic(frame_states, codebooks.embed_level(0, codes[..., 0]), mask, dropout)
            losses["acoustic"] = self.acoustic.head.compute_loss(codebooks, states, codes, row_weights)
        return losses

    def _get_dropout(self, inputs: Mapping[str, mx.array], name: str, first_layer: int = 0) -> Dropout | None:
        return Dropout(self.config.dropout, inputs[name]).advance(first_layer) if name in inputs else None


def _sample_row_indices(data: Dataset) -> range:
    return range(0, len(data), math.ceil(len(data) / 200))


def _add_corpus_ids(config: DurationConfig, data: Dataset) -> DurationConfig:
    """Return `config` with the symbols and think tokens of `data` appended. Raises if `data` cannot train it."""
    if data.spec.options["cfg_dropout"]:
        raise ValueError("cfg_dropout is not supported by backbone='duration': omit it, or use --backbone transformer")
    untimed_count, has_prose = 0, False
    symbols: set[int] = set()
    characters: set[str] = set()
    tokens = {data.vocab.think_start_id, data.vocab.think_end_id}
    for row in InputEncoder(data.vocab, config.phonemes, [], [], []).read_dataset(data):
        symbols.update(row.sequence.symbols.tolist())
        characters.update(row.text)
        tokens.update(row.think_ids)
        has_prose = has_prose or bool(split_tags(data.vocab.decode(row.think_ids))[0])
        untimed_count += not len(row.codes)
    reason = f"{untimed_count:,} of {len(data):,} rows have no plan with one duration for each word of the prompt"
    if untimed_count == len(data):
        raise ValueError(f"{reason}, which backbone='duration' needs: run prepare, or use --backbone transformer")
    if untimed_count:
        warn_at_caller(f"{reason}, so their audio is not trained on")
    return dataclasses.replace(
        config,
        writes_prose=has_prose,
        scripts=sorted({*config.scripts, *map(get_script, filter(str.isalpha, characters))}),
        symbols=append_new_ids(config.symbols, symbols),
        tokens=append_new_ids(config.tokens or [], tokens),
    )
