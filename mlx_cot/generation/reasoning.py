"""Grammar-constrained decoding of think blocks: prose and tags, then a plan with one valid entry per word."""

from collections.abc import Generator, Iterable, Sequence
from enum import Enum
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from mlx_cot.corpus.rows import join_tags, split_tags
from mlx_cot.datasets.batch import EMPTY_CODE
from mlx_cot.generation import sampling
from mlx_cot.generation.decode import Arrays, DecodeSession, DecodeStep, Position
from mlx_cot.generation.edits import apply_plan_changes
from mlx_cot.generation.requests import get_plan_durations
from mlx_cot.layouts.plans import encode_plan
from mlx_cot.layouts.sequence import encode_prompt
from mlx_cot.models.autoregressive import AutoregressiveModel
from mlx_cot.models.base import GenerationConfig, GenerationRequest, ReasoningBlock, SpeechModel
from mlx_cot.nn.conditioning import ENTRIES_BEGUN
from mlx_cot.plan import BIN_FRAMES, PlanWord

_DEFAULT_PROSE_TOKENS, _MAX_TAG_TOKENS = 512, 64
_TOKENS_PER_PLAN_ENTRY = 4

# Yields the next token, or a constraint. After a constraint it is sent the sampled token, and yields what follows.
type TokenProgram = Generator[int | TokenConstraint, int, Any]


class TokenConstraint(Enum):
    """The sets of tokens that sampling may be restricted to."""

    THINK_OR_AUDIO, TEXT, PITCH_OR_DURATION, DURATION, ENERGY = range(5)


class ReasoningDecoder:
    """Generates the think blocks of a batch, one token per step. A model that `is_flat` has no `codes` input."""

    def __init__(self, model: AutoregressiveModel, compile: bool, *, is_flat: bool) -> None:
        self._model, self._vocab, self._is_flat = model, model.spec.vocab, is_flat
        self._grammar = ReasoningGrammar(model, keeps_empty_block=is_flat and model.spec.options["stage"] == 2)
        tokens = model.config.tokens
        # The token id of each class of the text head; -1 for the class that all unknown tokens share.
        self._class_ids = np.arange(model.backbone.vocab_size) if tokens is None else np.array([-1, *tokens])
        is_allowed = [np.isin(self._class_ids, ids) for ids in self._grammar.list_allowed_tokens()]
        self._constraint_biases = mx.array(np.where(is_allowed, 0, -np.inf), mx.float32)
        self._step = DecodeStep(model, self._sample_token, compile)

    def generate_blocks(
        self,
        requests: Sequence[GenerationRequest],
        config: GenerationConfig,
        rngs: Sequence[np.random.Generator],
        row_inputs: Arrays,
    ) -> tuple[list[ReasoningBlock], DecodeSession | None]:
        """Return each request's block with its edits applied, and a session that has processed all rows up to <AUDIO>.

        The session is None if nothing was sampled, or if edits changed tokens that it had processed.
        """
        rows = [_ReasoningState(self._grammar, request, config) for request in requests]
        session = self._decode_rows(rows, config, rngs, row_inputs) if any(row.constraint for row in rows) else None
        for row, request in zip(rows, requests, strict=True):
            if request.changes_plan:
                self._grammar.apply_edits(row.block, request)
                session = None
        return [row.block for row in rows], session

    def build_prefix(self, text: str, block: ReasoningBlock) -> list[Position]:
        """Return the positions of the prompt for `text`, followed by `block`."""
        return self._build_positions(encode_prompt(self._vocab, text) + block.ids)

    def _decode_rows(
        self,
        rows: Sequence[_ReasoningState],
        config: GenerationConfig,
        rngs: Sequence[np.random.Generator],
        row_inputs: Arrays,
    ) -> DecodeSession:
        session = DecodeSession(self._model, [self._build_positions(row.ids[:-1]) for row in rows], row_inputs)
        for row in rows:
            row.fed_count = len(row.ids) - 1
        temperature = None if config.is_greedy else mx.array([config.temperature[0]] * len(rows), mx.float32)
        top_k = config.top_k if config.reasoning_top_k is None else config.reasoning_top_k
        top_p = mx.array(config.top_p if config.reasoning_top_p is None else config.reasoning_top_p, mx.float32)
        while any(is_active := [row.fed_count < len(row.ids) for row in rows]):
            positions = [self._build_last_position(row.ids[: row.fed_count + 1]) for row in rows]
            constraints, uniforms = np.zeros(len(rows), np.int32), np.zeros(len(rows), np.float32)
            sampled_rows = []
            for index, row in enumerate(rows):
                row.fed_count += is_active[index]
                if row.constraint and row.fed_count == len(row.ids):
                    constraints[index], uniforms[index] = row.constraint.value, rngs[index].random(dtype=np.float32)
                    sampled_rows.append(index)
            arguments = mx.array(constraints), temperature, top_k, top_p, mx.array(uniforms)
            classes = session.step(self._step, positions, is_active, row_inputs, *arguments)
            for index in sampled_rows:
                rows[index].advance_program(int(self._class_ids[np.asarray(classes)[index]]))
        return session

    def _sample_token(
        self,
        hidden: mx.array,
        constraints: mx.array,
        temperature: mx.array | None,
        top_k: int,
        top_p: mx.array,
        uniforms: mx.array,
    ) -> mx.array:
        logits = self._model.compute_text_logits(hidden) + self._constraint_biases[constraints]
        if temperature is None:
            return sampling.sample_greedy(logits)
        return sampling.sample_top_k_top_p(logits, temperature, top_k, top_p, uniforms)

    def _build_positions(self, ids: list[int]) -> list[Position]:
        entry_counts = accumulate(int(token == self._vocab.plan_word_sep_id) for token in ids)
        return list(map(self._build_position, ids, entry_counts, strict=True))

    def _build_last_position(self, ids: list[int]) -> Position:
        return self._build_position(ids[-1], ids.count(self._vocab.plan_word_sep_id))

    def _build_position(self, token: int, entry_count: int) -> Position:
        if self._is_flat:
            return {"input_ids": token}
        return {"input_ids": token, "codes": [EMPTY_CODE] * len(self._model.code_counts), ENTRIES_BEGUN: entry_count}


class _ReasoningState:
    """One request's tokens so far. Its program runs ahead of the model, up to the next `constraint`."""

    def __init__(self, grammar: ReasoningGrammar, request: GenerationRequest, config: GenerationConfig) -> None:
        self.block = ReasoningBlock()
        self.constraint: TokenConstraint | None = None
        self.fed_count = 0
        self._prompt_ids = encode_prompt(grammar.vocab, request.text)
        self._program = grammar.emit_block(request, config, self.block)
        self.advance_program(None)

    @property
    def ids(self) -> list[int]:
        return self._prompt_ids + self.block.ids

    def advance_program(self, sampled_token: int | None) -> None:
        try:
            item = self._program.send(sampled_token)  # type: ignore[arg-type]
            while not isinstance(item, TokenConstraint):
                self.block.ids.append(item)
                item = next(self._program)
            self.constraint = item
        except StopIteration:
            self.constraint = None


class ReasoningGrammar:
    """The valid think blocks of `model`. With `keeps_empty_block`, `cot_mode="none"` still has the two delimiters."""

    def __init__(self, model: AutoregressiveModel, keeps_empty_block: bool) -> None:
        self.vocab = model.spec.vocab
        self._model = model
        self._keeps_empty_block = keeps_empty_block

    def list_allowed_tokens(self) -> list[np.ndarray]:
        """Return the token ids of each `TokenConstraint`, in the order of its values."""
        vocab = self.vocab
        markup_ids = [token_id for token, token_id in vocab.tokenizer.markup_ids.items() if not token.isspace()]
        text_ids = np.setdiff1d(np.arange(vocab.tokenizer.size), [*vocab.token_ids.values(), *markup_ids])
        end_ids = [vocab.think_end_id, vocab.plan_start_id] if self._model.spec.plan else [vocab.think_end_id]
        return [
            np.array([vocab.think_start_id, vocab.audio_start_id]),
            np.append(text_ids, end_ids),
            np.append(vocab.pitch_ids, vocab.duration_ids),
            vocab.duration_ids,
            vocab.energy_ids,
        ]

    def emit_block(self, request: GenerationRequest, config: GenerationConfig, block: ReasoningBlock) -> TokenProgram:
        """Yield the tokens and constraints of the think block for `request`, and record its content in `block`."""
        vocab = self.vocab
        if self._model.cot_mode == "none":
            if self._keeps_empty_block:
                yield from _emit_tokens([vocab.think_start_id, vocab.think_end_id])
            return
        word_count = len(request.words) if self._model.spec.plan else 0
        is_required = word_count or request.reasoning or request.tags
        if not is_required and (
            request.reasoning == "" or (yield TokenConstraint.THINK_OR_AUDIO) == vocab.audio_start_id
        ):
            return
        yield vocab.think_start_id
        yield from self._emit_prose_and_tags(request, self._compute_token_budget(request, config, word_count), block)
        if word_count:
            yield from self._emit_plan(request, word_count, block)
        yield vocab.think_end_id

    def apply_edits(self, block: ReasoningBlock, request: GenerationRequest) -> None:
        """Apply the edits and the speed of `request` to the plan of `block`, and encode its tokens again."""
        apply_plan_changes(block, request)
        ids_before_plan = block.ids[: block.ids.index(self.vocab.plan_start_id)]
        block.ids = [*ids_before_plan, *encode_plan(self.vocab, block.plan), self.vocab.think_end_id]

    def _compute_token_budget(self, request: GenerationRequest, config: GenerationConfig, word_count: int) -> int:
        """Return the maximum number of prose and tag tokens. A third of the free context is reserved for frames."""
        model, options = self._model, self._model.spec.options
        if model.cot_mode == "plan":
            return 0
        budget = count_max_text_tokens(model)
        used_tokens = len(encode_prompt(self.vocab, request.text)) + _TOKENS_PER_PLAN_ENTRY * word_count
        context_limit = (options["max_seq_len"] - used_tokens) * 2 // 3
        return min(config.reasoning_budget(word_count) if config.reasoning_budget else budget, context_limit)

    def _emit_prose_and_tags(self, request: GenerationRequest, budget: int, block: ReasoningBlock) -> TokenProgram:
        vocab = self.vocab
        ids, is_open = encode_forced_text(self._model, request)
        yield from _emit_tokens(ids)
        if is_open:
            for _ in range(budget):
                token = yield TokenConstraint.TEXT
                if token in (vocab.think_end_id, vocab.plan_start_id):
                    break
                yield token
                ids.append(token)
        block.reasoning, block.tags = parse_think_text(self._model, ids)

    def _emit_plan(self, request: GenerationRequest, word_count: int, block: ReasoningBlock) -> TokenProgram:
        vocab = self.vocab
        if request.plan:
            block.plan, block.durations = [word for word, _ in request.plan], get_plan_durations(request)
            yield from _emit_tokens(encode_plan(vocab, block.plan))
            return
        pitch_ids, duration_ids, energy_ids = map(list, (vocab.pitch_ids, vocab.duration_ids, vocab.energy_ids))
        yield vocab.plan_start_id
        for _ in range(word_count):
            yield vocab.plan_word_sep_id
            token = yield from _emit_sampled_token(TokenConstraint.PITCH_OR_DURATION)
            pitch_bin = pitch_ids.index(token) if token in pitch_ids else None
            if pitch_bin is not None:
                token = yield from _emit_sampled_token(TokenConstraint.DURATION)
            energy_token = yield from _emit_sampled_token(TokenConstraint.ENERGY)
            block.plan.append(PlanWord(pitch_bin, duration_ids.index(token), energy_ids.index(energy_token)))
        block.durations = [BIN_FRAMES[word.dur_bin] for word in block.plan]
        yield vocab.plan_end_id


def encode_forced_text(model: SpeechModel, request: GenerationRequest) -> tuple[list[int], bool]:
    """Return the user's prose and tags, tokenized as in training, and whether the model may continue them.

    No prose is sampled if the user set tags, because it could contradict them.
    """
    vocab, supports_tags = model.spec.vocab, model.capabilities.tags
    ids = vocab.encode(request.reasoning or "")
    separator = " " if ids else ""
    has_prose = request.reasoning is not None
    if request.tags:
        ids += vocab.encode(separator + join_tags(**request.tags))
    elif has_prose and supports_tags:
        ids += vocab.encode(separator + join_tags().partition("neutral")[0])  # up to the first tag's value
    return ids, not request.tags and (not has_prose or supports_tags)


def count_max_text_tokens(model: SpeechModel) -> int:
    """Return the most tokens of prose and tags that a think block of `model` can have."""
    prose_tokens = model.spec.options.get("max_reasoning_tokens") or _DEFAULT_PROSE_TOKENS
    return (prose_tokens if model.capabilities.reasoning else 0) + _MAX_TAG_TOKENS


def parse_think_text(model: SpeechModel, ids: Sequence[int]) -> tuple[str, dict[str, str]]:
    """Return the prose and the tags that the tokens `ids` spell."""
    text = model.spec.vocab.decode(ids)
    return split_tags(text) if model.capabilities.tags else (text.strip(), {})


def _emit_tokens(tokens: Iterable[int]) -> TokenProgram:
    for token in tokens:  # noqa: UP028 (a list's iterator has no `send`)
        yield token


def _emit_sampled_token(constraint: TokenConstraint) -> TokenProgram:
    token = yield constraint
    yield token
    return token
