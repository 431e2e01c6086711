"""`Generator`: text-to-speech inference with any model family."""

import dataclasses
import inspect
import math
import warnings
from annotationlib import Format
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Literal, Self, overload

import numpy as np

from mlx_cot.errors import DataError, format_value, is_user_error
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.generation.rendering import Pause, StreamRenderer
from mlx_cot.generation.requests import make_request, split_request
from mlx_cot.generation.speech import Speech, Turn
from mlx_cot.generation.voices import needs_self_reference, read_voice, resolve_voice, set_self_reference
from mlx_cot.models.base import (
    Decoding,
    GeneratedSequence,
    GenerationConfig,
    GenerationRequest,
    ReasoningBlock,
    SpeechModel,
)
from mlx_cot.models.loading import Name, load_model
from mlx_cot.nn import precision
from mlx_cot.options import document_options
from mlx_cot.plan import PlanWord
from mlx_cot.runtime.hashing import compute_digest
from mlx_cot.runtime.memory import bounded_cache
from mlx_cot.tokenization.lexicon import load_lexicon
from mlx_cot.tokenization.sentences import PAUSE_MARK

type TextInput = str | Mapping[str, Any]

_CONDITIONING_KEYWORDS = tuple(inspect.signature(make_request, annotation_format=Format.FORWARDREF).parameters)[2:]
_FIRST_CHUNK_FRAMES, _MAX_CHUNK_FRAMES = 4, 16  # a stream's chunks double in size between these limits


class Generator:
    """Generates speech with `model`. Call it with a text, or with a list of texts, which are generated in batches.

    These keywords condition all texts of a call. In a list, a dict with `text` and any of them conditions that text.

    - `speaker`: a name, an id, or -1 for none.
    - `reasoning`, `emotion`, `pace`, `pitch`: the prose and tags of the think block.
    - `plan`: as in a row, with one entry per word. `durations` sets each word's frame count.
    - `change`: edits to the plan, such as `{"never": "higher and longer"}`.
    - `speed`: from 0.5 to 2.
    - `lexicon`: respellings, as a dict such as `{"Siobhan": "shiv awn"}` or a file.
    - `language`: the language in which numbers are spelled out, instead of the model's.
    - `prosody`: a prosody vector.
    - `voice`: a reference recording or its codes. It defaults to the model's stored reference; `[]` means none.
    - `history`: the earlier turns, for a dialogue model.
    """

    def __init__(self, model: SpeechModel, compile: bool = True) -> None:
        if not isinstance(model, SpeechModel):
            raise TypeError(f"model must come from load_model or Trainer, got {type(model).__name__}")
        self.model = model
        self._strategy = model.create_decoding_strategy(compile)

    @classmethod
    def load(
        cls,
        name: Name,
        *,
        checkpoint: str | int | None = None,
        base: Name | None = None,
        dtype: Literal["float32", "bfloat16"] | None = None,
        quantize: Literal[4, 8] | None = None,
        compile: bool = True,
    ) -> Self:
        """Load a model for inference.

        Args:
            name: Any name that `load_model` takes, such as "starter" or a run.
            checkpoint: For a run, "latest" (the default), "best" or a step number.
            base: The current location of a fine-tuned model's base weights, if they have moved.
            dtype: The dtype to cast the weights to.
            quantize: Bits per weight of the layer stacks.
            compile: Whether to compile the decode steps with `mx.compile`.
        """
        if dtype not in (None, "float32", "bfloat16") or quantize not in (None, 4, 8):
            raise ValueError(f"dtype must be float32 or bfloat16, and quantize 4 or 8; got {dtype=} and {quantize=}")
        model = load_model(name, checkpoint=checkpoint, base=base, lazy=True)
        model.freeze()
        if dtype == "float32":
            precision.cast_to_float32(model)
        elif dtype or quantize:
            precision.cast_frozen_to_bfloat16(model)
        if quantize:
            for stack in model.stacks.values():
                precision.quantize_frozen(stack, quantize)
        with bounded_cache():
            precision.evaluate_weights(model)
        return cls(model, compile)

    @overload
    def __call__(self, text: str, **keywords: Any) -> Speech: ...

    @overload
    def __call__(self, text: Sequence[TextInput], **keywords: Any) -> list[Speech]: ...

    @document_options(SamplingOptions)
    def __call__(self, text: str | Sequence[TextInput], **keywords: Any) -> Speech | list[Speech]:
        """Generate speech. A truncated or implausibly short result is retried, with a warning if all attempts fail."""
        is_single = isinstance(text, str | Mapping)
        speeches = list(self.each([text] if is_single else text, **keywords))  # type: ignore[list-item]
        return speeches[0] if is_single else speeches

    def each(self, texts: Sequence[TextInput], **keywords: Any) -> Iterator[Speech]:
        """Validate all `texts`, then yield each one's speech as soon as its batch is generated."""
        return self.generate_requests(*self.parse_requests(texts, keywords))

    def stream(self, text: str, **keywords: Any) -> Iterator[Speech]:
        """Yield the speech in chunks as it is generated, without retries. Their `samples` concatenate to its audio."""
        (request,), options = self.parse_requests([text], keywords)
        return self._stream_request(request, split_request(request, self.model), options)

    def parse_requests(
        self, texts: Iterable[TextInput], keywords: Mapping[str, Any]
    ) -> tuple[list[GenerationRequest], SamplingOptions]:
        """Validate `texts` and `keywords`. A dict's `source`, a (file, line) pair, locates an error in its text."""
        shared = {name: value for name, value in keywords.items() if name in _CONDITIONING_KEYWORDS}
        options = SamplingOptions.from_keywords({name: keywords[name] for name in keywords if name not in shared})
        if options.guidance not in (None, 1) and not self.model.capabilities.guidance:
            raise ValueError(f"guidance={options.guidance} needs a model that was trained with --cfg-dropout")
        shared, requests = self._read_files(shared), []
        for text in texts:
            conditioning: dict[str, Any] = self._read_files(text) if isinstance(text, Mapping) else {"text": text}
            source = conditioning.pop("source", None)
            try:
                requests.append(resolve_voice(make_request(self.model, **shared | conditioning), self.model))
            except ValueError as error:
                if not (source and is_user_error(error)):
                    raise
                raise DataError(str(error), file=source[0], line=source[1], kind="text") from error
        return requests, options

    def generate_requests(self, requests: Sequence[GenerationRequest], options: SamplingOptions) -> Iterator[Speech]:
        """Yield the speech of each of `requests`, which are from `parse_requests`."""
        return self._generate_texts([split_request(request, self.model) for request in requests], requests, options)

    def _read_files(self, conditioning: Mapping[str, Any]) -> dict[str, Any]:
        loaded = dict(conditioning)
        if loaded.get("voice") is not None and self.model.capabilities.reference_voice:
            loaded["voice"] = read_voice(loaded["voice"], self.model)
        if loaded.get("lexicon") is not None:
            loaded["lexicon"] = load_lexicon(loaded["lexicon"])
        return loaded

    def _generate_texts(
        self,
        chunks_by_text: list[list[GenerationRequest]],
        requests: Sequence[GenerationRequest],
        options: SamplingOptions,
    ) -> Iterator[Speech]:
        chunk_speeches = self._generate_chunks(chunks_by_text, options)
        for request, chunks in zip(requests, chunks_by_text, strict=True):
            speeches = list(islice(chunk_speeches, len(chunks)))
            prompt = " ".join(chunk.text for chunk in chunks) if PAUSE_MARK.search(request.text) else request.text
            speech = speeches[0] if len(chunks) == 1 else Speech.concatenate(prompt, speeches)
            _warn_about_problem(speech)
            yield speech

    def _generate_chunks(
        self, chunks_by_text: list[list[GenerationRequest]], options: SamplingOptions
    ) -> Iterator[Speech]:
        """Yield each chunk's speech in order. A batch ends early at a chunk that is the later chunks' reference."""
        batch: list[GenerationRequest] = []
        for chunks in chunks_by_text:
            if len(chunks) > 1 and needs_self_reference(chunks[0], self.model):
                speeches = self._generate_batch([*batch, chunks[0]], options)
                yield from speeches
                batch, chunks = [], [set_self_reference(chunk, speeches[-1].codes) for chunk in chunks[1:]]
            for chunk in chunks:
                batch.append(chunk)
                if len(batch) == options.batch_size:
                    yield from self._generate_batch(batch, options)
                    batch = []
        if batch:
            yield from self._generate_batch(batch, options)

    @bounded_cache()
    def _generate_batch(self, requests: list[GenerationRequest], options: SamplingOptions) -> list[Speech]:
        config = resolve_generation_config(self.model, options)
        speeches: dict[int, Speech] = {}
        requests, pending = list(requests), list(range(len(requests)))
        # A greedy retry would give the same result, and truncation at the user's max_frames is intended.
        for attempt in range(1 if config.is_greedy or options.max_frames else options.attempts):
            decoding = self._start_decoding([requests[index] for index in pending], config, options.seed, attempt)
            while not all(sequence.is_finished for sequence in decoding.sequences):
                decoding.step()
            for index, sequence in zip(pending, decoding.sequences, strict=True):
                speeches[index] = self._build_speech(requests[index], sequence, options)
                requests[index] = _pin_plan(requests[index], sequence.reasoning_block)
            del decoding  # frees its KV cache before the next attempt's prefill
            if not (pending := [index for index in pending if speeches[index].problem]):
                break
        return list(speeches.values())

    def _stream_request(
        self, request: GenerationRequest, text_chunks: list[GenerationRequest], options: SamplingOptions
    ) -> Iterator[Speech]:
        config = resolve_generation_config(self.model, options)
        renderer = StreamRenderer(self.model.spec.codec, request.tempo)
        chunk_frames, reference_codes = _FIRST_CHUNK_FRAMES, None
        for number, text_chunk in enumerate(text_chunks, 1):
            if reference_codes is not None:
                text_chunk = set_self_reference(text_chunk, reference_codes)
            with bounded_cache():
                decoding = self._start_decoding([text_chunk], config, options.seed, attempt=0)
            (sequence,), emitted_count = decoding.sequences, 0
            while True:
                # The last frame is withheld, so that a final chunk exists to carry `stopped` and `problem`.
                pending = sequence.final_frames[emitted_count : None if sequence.is_finished else -1]
                if len(pending) >= chunk_frames or sequence.is_finished:
                    codes, is_last = pending[:chunk_frames], sequence.is_finished and len(pending) <= chunk_frames
                    pauses = _list_pauses(text_chunk, len(codes), is_first=not emitted_count, is_last=is_last)
                    stream_chunk = renderer.append_chunk(codes, pauses, is_last and number == len(text_chunks))
                    speech = self._build_speech(text_chunk, sequence, options, is_last)
                    speech = dataclasses.replace(speech, codes=codes, pauses=pauses, stream_chunk=stream_chunk)
                    _warn_about_problem(speech)
                    yield speech
                    emitted_count, chunk_frames = emitted_count + len(codes), min(2 * chunk_frames, _MAX_CHUNK_FRAMES)
                    if is_last:
                        break
                else:
                    with bounded_cache():
                        decoding.step()
            del decoding  # frees its KV cache before the next text chunk's prefill
            if reference_codes is None and needs_self_reference(request, self.model):
                reference_codes = sequence.final_frames

    def _start_decoding(
        self, requests: list[GenerationRequest], config: GenerationConfig, seed: int, attempt: int
    ) -> Decoding:
        self.model.eval()
        seeds = [np.random.SeedSequence([seed, attempt, int(compute_digest(request.text), 16)]) for request in requests]
        return self._strategy.start_decoding(requests, config, seeds)

    def _build_speech(
        self, request: GenerationRequest, sequence: GeneratedSequence, options: SamplingOptions, is_last: bool = True
    ) -> Speech:
        spec, block, codes = self.model.spec, sequence.reasoning_block, sequence.final_frames
        fields: dict[str, Any] = {"prompt": request.text, "codes": codes, "codec": spec.codec}
        fields |= {"word_numbers": request.word_numbers, "word_starts": block.starts}
        fields |= {"tempo": request.tempo, "pauses": _list_pauses(request, len(codes))}
        if is_last:
            has_failed = not sequence.stopped and len(codes) < (options.max_frames or math.inf)
            fields |= {"stopped": sequence.stopped, "problem": sequence.problem, "has_failed": has_failed}
        if self.model.capabilities.dialogue:
            return Turn(**fields, voice=request.voice)
        return Speech(
            **fields,
            reasoning=block.reasoning,
            tags=block.tags,
            plan=block.plan,
            durations=block.durations,
            speaker=request.speaker,
            speaker_name=None if request.speaker is None else spec.speakers.get(request.speaker),
            prosody=request.prosody,
            splits_compounds=request.splits_compounds,
        )


def resolve_generation_config(model: SpeechModel, options: SamplingOptions) -> GenerationConfig:
    """Return `model.generation_config`, overridden by the `options` that are not None."""
    overrides: dict[str, Any] = {
        "temperature": None if options.temperature is None else (options.temperature,),
        "repetition_penalty": None if options.repetition_penalty is None else (options.repetition_penalty,),
        "top_k": options.top_k,
        "top_p": options.top_p,
        "reasoning_top_k": options.top_k,
        "reasoning_top_p": options.top_p,
        "stop_threshold": options.stop_threshold,
        "guidance": options.guidance,
        "max_frames": options.max_frames,
    }
    if not options.guards:
        overrides |= {"loop_distances": range(0), "pause_codes": (), "resample_window": 0}
    overrides = {name: value for name, value in overrides.items() if value is not None}
    return dataclasses.replace(model.generation_config, **overrides)


def _pin_plan(request: GenerationRequest, block: ReasoningBlock) -> GenerationRequest:
    """Return the request for a retry. It keeps the first attempt's plan, so that only an edit can change a word."""
    if not block.plan:
        return request
    plan: list[tuple[PlanWord, int | None]] = list(zip(block.plan, block.durations, strict=True))
    pinned = dataclasses.replace(request, reasoning=block.reasoning, tags=block.tags, plan=plan, edits={}, speed=1.0)
    return dataclasses.replace(pinned, is_plan_generated=not request.has_user_plan)


def _list_pauses(
    request: GenerationRequest, frame_count: int, is_first: bool = True, is_last: bool = True
) -> list[Pause]:
    pauses = [Pause(0, is_first * request.pause_before), Pause(frame_count, is_last * request.pause_after)]
    return [pause for pause in pauses if pause.seconds]


def _warn_about_problem(speech: Speech) -> None:
    if speech.problem:
        warnings.warn(f"{speech.problem} ({format_value(speech.prompt)})", stacklevel=4)
