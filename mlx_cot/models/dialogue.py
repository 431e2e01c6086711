"""The family that generates the turns of a conversation in a reference voice, for the dialogue layout."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.datasets.batch import Batch
from mlx_cot.datasets.spec import Spec
from mlx_cot.generation.decode import DecodeBatch, FrameDecoder, Position, SequenceState, StepProbabilities
from mlx_cot.generation.stopping import StoppingCriteria, compute_turn_limits
from mlx_cot.layouts.dialogue_format import DialogueFormat
from mlx_cot.layouts.options import RealtimeOptions
from mlx_cot.layouts.realtime import RealtimeProcessor
from mlx_cot.models.autoregressive import AutoregressiveConfig, AutoregressiveModel
from mlx_cot.models.base import GenerationConfig, GenerationRequest, ModelCapabilities, ReasoningBlock
from mlx_cot.nn.cross_entropy import Loss
from mlx_cot.nn.embeddings import ChannelEmbedding
from mlx_cot.nn.heads import CodeHeads, CodeSampler, DepthModule
from mlx_cot.nn.losses import CODE_POSITIONS, dialogue_loss, find_positions


class DialogueModel(AutoregressiveModel):
    """Reads a text channel and code channels in parallel, and predicts only codes."""

    family = "dialogue"
    heads: CodeHeads

    def __init__(self, config: AutoregressiveConfig, spec: Spec) -> None:
        super().__init__(config, spec)
        self.backbone.pop("head", None)
        sizes = config.codebook_sizes
        self.codes = ChannelEmbedding(self.hidden_size, len(sizes), sizes[0], spec.vocab.options.audio_channel_pad)
        self.heads = self._create_frame_heads()

    @classmethod
    def accepts(cls, spec: Spec) -> bool:
        return isinstance(spec.vocab, DialogueFormat)

    @property
    def capabilities(self) -> ModelCapabilities:
        return dataclasses.replace(super().capabilities, reference_voice=True, dialogue=True)

    @property
    def code_counts(self) -> list[int]:
        return [self.codes.filler] * len(self.config.codebook_sizes)

    def __call__(self, batch: Mapping[str, mx.array], key: mx.array | None = None, cache: Any = None) -> mx.array:
        ids = batch["input_ids"]
        return self.backbone(self._embed_text(ids[..., 0]) + self.codes(ids[..., 1:]).sum(axis=-2), cache)

    def prepare_batch(self, batch: Batch, key: mx.array | None = None) -> Batch:
        """Add the positions that have labels, so that `losses` skips the others."""
        has_label = np.asarray(batch["labels"])[:, 1:].max(axis=-1) >= 0
        return batch | {CODE_POSITIONS: find_positions(has_label)}

    def losses(self, batch: Mapping[str, mx.array], key: mx.array | None = None) -> dict[str, Loss]:
        return {"codes": dialogue_loss(self.normalize_hidden(self(batch)).astype(self.head_dtype), self.heads, batch)}

    def create_decoding_strategy(self, compile: bool) -> DialogueStrategy:
        return DialogueStrategy(self, compile)

    def sample_frame(self, hidden: mx.array, sampler: CodeSampler) -> mx.array:
        code_count, stop_token = self.code_counts[0], self.spec.vocab.options.audio_eos_token

        def sample_valid_code(level: int, logits: mx.array) -> mx.array:
            code_logits = logits[:, :code_count]
            if level == 0:
                code_logits = mx.concatenate([code_logits, logits[:, stop_token, None]], axis=1)
            return sampler(level, code_logits)

        return super().sample_frame(hidden, sample_valid_code)

    def _create_frame_heads(self) -> CodeHeads:
        return DepthModule(self.hidden_size, self.config.codebook_sizes, **self.config.depth)

    def _embed_text(self, ids: mx.array) -> mx.array:
        return self.backbone.embed(ids)


class DialogueStrategy:
    """Prefills the system prompt, reference voice and history, then decodes the assistant's turn."""

    def __init__(self, model: DialogueModel, compile: bool) -> None:
        self._model = model
        options = {field.name: model.spec.options[field.name] for field in dataclasses.fields(RealtimeOptions)}
        self._processor = RealtimeProcessor(model.spec.vocab, **options)
        self._frame_decoder = FrameDecoder(model, compile)

    def start_decoding(
        self, requests: Sequence[GenerationRequest], config: GenerationConfig, seeds: Sequence[np.random.SeedSequence]
    ) -> DecodeBatch:
        sequences, prefixes = [], []
        for request, seed in zip(requests, seeds, strict=True):
            turns = [*request.history, {"role": "assistant", "text": request.text}]
            prompt = self._processor.make_prompt(turns, request.voice, time_axis=0)
            *prefix, make_first_input = np.asarray(prompt.input_ids).tolist()
            prefixes.append([{"input_ids": ids} for ids in prefix])

            pending_text = np.asarray(prompt.pending_text).tolist()
            limits = compute_turn_limits(self._model, request.text, len(pending_text), config)
            stopping, rng = StoppingCriteria(config, limits), np.random.default_rng(seed)
            sequences.append(DialogueSequenceState(self._model, stopping, rng, make_first_input, pending_text))
        return DecodeBatch(self._frame_decoder, config, sequences, prefixes, row_inputs={})


class DialogueSequenceState(SequenceState):
    """An assistant's turn. Each frame is fed with the next token of `pending_text`, and level 0 samples the stop."""

    def __init__(
        self,
        model: DialogueModel,
        stopping: StoppingCriteria,
        rng: np.random.Generator,
        make_first_input: list[int],
        pending_text: list[int],
    ) -> None:
        super().__init__(model, stopping, rng, ReasoningBlock())
        self._first_input = make_first_input
        self._pending_text = pending_text
        self._stop_token = model.code_counts[0]

    def get_position(self, step: int) -> Position:
        if not step:
            return {"input_ids": self._first_input}
        return {"input_ids": [self._pending_text[min(step, len(self._pending_text)) - 1], *self.steps[step - 1]]}

    def accept_step(self, codes: list[int], probabilities: StepProbabilities) -> None:
        self.is_finished = self.stopping.check_stop_token(codes[0] == self._stop_token, len(self.steps))
        if not self.is_finished:
            self._append_step(codes)

    @property
    def frames(self) -> np.ndarray:
        return self._stack_steps()
