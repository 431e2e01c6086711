"""Whisper ASR: language identification, transcription, and alignment of a given text."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from mlx_cot.audio.audio_file import decode
from mlx_cot.audio.dtw import compute_token_boundaries
from mlx_cot.audio.manifests import Recording
from mlx_cot.audio.networks.whisper import SAMPLE_RATE, STEP_RATE, EncodedAudio, Whisper, select_rows
from mlx_cot.audio.vad import VoiceActivity
from mlx_cot.errors import DataError
from mlx_cot.runtime.hub import fetch_weight_files

WINDOW_SECONDS = 30
WINDOW_SAMPLES = WINDOW_SECONDS * SAMPLE_RATE
MAX_TOKENS_PER_SECOND = 14  # above the rate of any language, so only a repetition loop reaches it
FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")
_MIN_PADDED_SECONDS = 6
_MIN_CONFIDENCE = 0.15
_NO_SPEECH_THRESHOLD, _MIN_CONFIDENCE_IN_SILENCE = 0.6, 0.37
_REPEATED_TOKENS = 24  # decoding stops when a repetition spans this many tokens

MIN_LANGUAGE_PROBABILITY = 0.9
MIN_DETECTION_SECONDS = 2.5  # on shorter audio, language identification is confidently wrong
_SAMPLE_SECONDS = 12
_SAMPLE_RECORDINGS = 12
_EXCERPT_SECONDS = 5
_EXCERPT_POSITIONS = (0.5, 0.25, 0.75, 0.0, 1.0)  # the middle first: a long recording may begin with music
_LANGUAGE_ALIASES = {"nb": "no", "jv": "jw", "kz": "kk", "iw": "he", "cmn": "zh", "fil": "tl"}


class ASRResult(NamedTuple):
    """The most probable language's code, its probability, and the transcript."""

    language: str
    probability: float
    text: str


class EncodedWindow(NamedTuple):
    """The encoder output for at most 30 s of audio."""

    encoder_output: EncodedAudio
    seconds: float


class Transcription(NamedTuple):
    """The greedy decoding of one window.

    `confidence` is the geometric mean of the token probabilities, or 0 after a repetition loop.
    """

    text: str
    confidence: float
    no_speech_probability: float

    @property
    def is_speech(self) -> bool:
        """Whether the text is credible. Whisper hallucinates on noise, but with low confidence."""
        threshold = _MIN_CONFIDENCE_IN_SILENCE if self.no_speech_probability > _NO_SPEECH_THRESHOLD else _MIN_CONFIDENCE
        return self.confidence >= threshold and any(character.isalnum() for character in self.text)


class CharacterAlignment(NamedTuple):
    """Each character's start and end in seconds, and its mismatch.

    The mismatch is the character's share of the log probability ratio of Whisper's top token to the actual token.
    """

    starts: np.ndarray
    ends: np.ndarray
    mismatches: np.ndarray


class WhisperASR:
    """Loads a multilingual Whisper in transformers' format, by hub name or directory."""

    def __init__(self, name: str) -> None:
        config, generation, tokenizer, weights = fetch_weight_files(name, [FILES], "the ASR model (--asr)")
        try:
            settings = json.loads(generation.read_bytes())
            self._languages: dict[str, int] = {token.strip("<|>"): id for token, id in settings["lang_to_id"].items()}
            self._start: int = settings["decoder_start_token_id"]
            self._end: int = settings["eos_token_id"]
            self._task: list[int] = [settings["task_to_id"]["transcribe"], settings["no_timestamps_token_id"]]
            self._suppressed_ids = [id for id in settings["suppress_tokens"] if id < self._end]
            shape = json.loads(config.read_bytes())
            layers, heads = shape["decoder_layers"], shape["decoder_attention_heads"]
            later_heads = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
            self._model = Whisper(shape, weights, settings.get("alignment_heads") or later_heads)
        except (ValueError, RuntimeError, KeyError) as error:
            raise ValueError(f"asr={name!r} is corrupt or is not a multilingual Whisper model") from error
        self.weights_file = weights
        self._tokenizer = Tokenizer.from_file(str(tokenizer))
        self._tokenizer.encode_special_tokens = True  # "<|en|>" in a transcript is text

    def transcribe_audio(self, samples: np.ndarray) -> ASRResult:
        """Greedy decoding of mono samples at `SAMPLE_RATE`. The first 30 s decide the language."""
        return self.transcribe_batch([samples], [None])[0]

    def transcribe_batch(self, waveforms: Sequence[np.ndarray], languages: Sequence[str | None]) -> list[ASRResult]:
        """Transcribe mono `waveforms` at `SAMPLE_RATE`. A language is detected where `languages` has None."""
        for language in languages:
            self.check_language(language)
        detected: dict[int, tuple[str, float]] = {}
        texts: list[list[str]] = [[] for _ in waveforms]
        for start in range(0, max(1, *map(len, waveforms)), WINDOW_SAMPLES):
            unfinished = [index for index, samples in enumerate(waveforms) if not start or len(samples) > start]
            windows = [self.encode_window(waveforms[index][start : start + WINDOW_SAMPLES]) for index in unfinished]
            if not start:
                for index, (language, language_probs) in enumerate(
                    zip(languages, self.detect_languages(windows), strict=True)
                ):
                    detected[index] = (language, 1.0) if language else get_top_language(language_probs)
            transcriptions = self.transcribe(windows, [detected[index][0] for index in unfinished])
            for index, transcription in zip(unfinished, transcriptions, strict=True):
                texts[index].append(transcription.text)
        return [ASRResult(*detected[index], " ".join(item).strip()) for index, item in enumerate(texts)]

    def supports_language(self, language: str) -> bool:
        return language in self._languages

    def check_language(self, language: str | None) -> None:
        """Raise ValueError if `language` is neither None nor a supported code."""
        if language is not None and not self.supports_language(language):
            raise ValueError(
                f"unsupported language {language!r}: Whisper supports {', '.join(sorted(self._languages))}"
            )

    def encode_window(self, samples: np.ndarray, padded_seconds: int = WINDOW_SECONDS) -> EncodedWindow:
        """Encode `samples`, zero-padded to `padded_seconds`. Whisper was trained on 30 s; less is faster."""
        padded = np.pad(samples, (0, padded_seconds * SAMPLE_RATE - len(samples)))
        return EncodedWindow(self._model.encode_audio(padded), len(samples) / SAMPLE_RATE)

    def encode_short_window(self, samples: np.ndarray) -> EncodedWindow:
        """Encode `samples` with 1 to 2 s of padding, and at least 6 s in total.

        Whisper-small is as accurate this way on recordings, but not on codec output.
        """
        seconds = math.ceil(len(samples) / SAMPLE_RATE) + 1
        return self.encode_window(samples, min(max(seconds, _MIN_PADDED_SECONDS), WINDOW_SECONDS))

    def detect_languages(self, windows: Sequence[EncodedWindow]) -> list[dict[str, float]]:
        """Return the probability of each language code for each of `windows`."""
        cache = self._model.create_cache([window.encoder_output for window in windows])
        logits = self._model.decode_tokens([[self._start]] * len(windows), cache)
        scores = logits[:, 0, list(self._languages.values())]
        return [dict(zip(self._languages, row.tolist(), strict=True)) for row in np.exp(_log_softmax(scores))]

    def transcribe(self, windows: Sequence[EncodedWindow], languages: Sequence[str]) -> list[Transcription]:
        """Decode `windows` greedily as one batch, each in its entry of `languages`."""
        cache = self._model.create_cache([window.encoder_output for window in windows])
        limits = [min(8 + MAX_TOKENS_PER_SECOND * item.seconds, self._model.max_tokens - 8) for item in windows]
        next_tokens = {index: self._build_prompt(language) for index, language in enumerate(languages)}
        tokens: list[list[int]] = [[] for _ in windows]
        scores: list[list[float]] = [[] for _ in windows]
        no_speech_probs: list[float] = []
        while next_tokens:
            active_indices = list(next_tokens)
            logits = self._model.decode_tokens(list(next_tokens.values()), cache)
            no_speech_probs = no_speech_probs or self._compute_no_speech_probs(logits[:, 0])
            log_probs = self._compute_text_log_probs(logits[:, -1])
            log_probs[:, self._suppressed_ids] = -np.inf
            next_tokens = {}
            for index, row in zip(active_indices, log_probs, strict=True):
                token = int(row.argmax())
                scores[index].append(row[token])
                if token == self._end:
                    continue
                tokens[index].append(token)
                if len(tokens[index]) >= limits[index] or _ends_in_repetition(tokens[index]):
                    scores[index].append(-np.inf)
                else:
                    next_tokens[index] = [token]
            if 0 < len(next_tokens) < len(active_indices):
                cache = select_rows(cache, [active_indices.index(index) for index in next_tokens])
        texts = [self._tokenizer.decode(item).strip() for item in tokens]
        confidences = [float(np.exp(np.mean(item))) for item in scores]
        return list(map(Transcription, texts, confidences, no_speech_probs, strict=False))

    def _compute_no_speech_probs(self, start_logits: np.ndarray) -> list[float]:
        no_speech = self._task[-1] - 1  # the token before <|notimestamps|>, in every Whisper
        log_probs = _log_softmax(start_logits)
        return np.exp(log_probs[:, no_speech]).tolist()

    def align_text(self, window: EncodedWindow, language: str, text: str) -> CharacterAlignment | None:
        """Align `text` to `window` by cross-attention. Return None if it is empty or exceeds the token limit."""
        encoding = self._tokenizer.encode(" " + text, add_special_tokens=False)
        prompt_ids, tokens = self._build_prompt(language), encoding.ids
        if not text or len(prompt_ids) + len(tokens) > self._model.max_tokens:
            return None
        logits, attention_scores = self._model.score_alignment(prompt_ids + tokens, window.encoder_output)
        first = len(prompt_ids) - 1  # the state that predicts the text's first token
        log_probs = self._compute_text_log_probs(logits[first:-1])
        mismatches = log_probs.max(axis=1) - log_probs[np.arange(len(tokens)), tokens]
        steps = max(1, round(window.seconds * STEP_RATE))
        edges = compute_token_boundaries(attention_scores[:, first:, :steps]) / STEP_RATE
        return _map_tokens_to_characters(encoding.offsets, edges, mismatches, len(text))

    def _build_prompt(self, language: str) -> list[int]:
        return [self._start, self._languages[language], *self._task]

    def _compute_text_log_probs(self, logits: np.ndarray) -> np.ndarray:
        return _log_softmax(logits[:, : self._end + 1])  # higher ids are special tokens


class LanguageResolver:
    """Resolves a recording's language: the stated one, else a confident detection, else the speaker's default."""

    def __init__(
        self,
        recordings: Sequence[Recording],
        recognizer: Callable[[], WhisperASR],
        detect_speech: Callable[[np.ndarray], VoiceActivity],
    ) -> None:
        self._detect_speech = detect_speech
        self._recognizer = recognizer
        self._recordings: dict[str | None, list[Recording]] = defaultdict(list)
        for recording in recordings:
            self._recordings[None].append(recording)
            if recording.speaker is not None:
                self._recordings[recording.speaker].append(recording)
        self._defaults: dict[str | None, str] = {}

    def resolve_language(self, recording: Recording, language_probs: dict[str, float], seconds: float) -> str:
        """Return a language code, given Whisper's `language_probs` for `seconds` of `recording`."""
        if recording.language and (stated := get_language_code(recording.language)) in language_probs:
            return stated
        language, probability = get_top_language(language_probs)
        if probability >= MIN_LANGUAGE_PROBABILITY and seconds >= MIN_DETECTION_SECONDS:
            return language
        return self._get_default_language(recording.speaker) or language

    def _get_default_language(self, speaker: str | None) -> str:
        """Detect the language on a sample of `speaker`'s recordings, or of all recordings if confidence is low."""
        if speaker not in self._defaults:
            language, is_confident = self._detect_language(self._recordings[speaker])
            self._defaults[speaker] = language if is_confident or speaker is None else self._get_default_language(None)
        return self._defaults[speaker]

    def _detect_language(self, recordings: Sequence[Recording]) -> tuple[str, bool]:
        longest_first = sorted(recordings, key=lambda recording: -len(recording.text or ""))
        samples = np.zeros(0, np.float32)
        excerpts = (excerpt for excerpt in map(self._find_speech_excerpt, longest_first) if excerpt is not None)
        for excerpt in islice(excerpts, _SAMPLE_RECORDINGS):
            samples = np.concatenate([samples, excerpt])
            if len(samples) >= _SAMPLE_SECONDS * SAMPLE_RATE:
                break
        if not len(samples):
            return "", False
        recognizer = self._recognizer()
        language, probability = get_top_language(
            recognizer.detect_languages([recognizer.encode_short_window(samples)])[0]
        )
        return language, probability >= MIN_LANGUAGE_PROBABILITY and len(samples) >= MIN_DETECTION_SECONDS * SAMPLE_RATE

    def _find_speech_excerpt(self, recording: Recording) -> np.ndarray | None:
        """Return the first excerpt in which the VAD finds speech and no music or noise."""
        for excerpt in _read_excerpts(recording):
            activity = self._detect_speech(excerpt)
            if activity.has_speech and not activity.non_speech_seconds:
                return excerpt
        return None


def get_language_code(name: str) -> str | None:
    """Return Whisper's code for a `name` such as "es", "pt-BR", "en_IN" or "English", or None if unsupported."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    name = name.strip().lower()
    code = TO_LANGUAGE_CODE.get(name) or re.split("[-_]", name)[0]
    code = _LANGUAGE_ALIASES.get(code, code)
    return code if code in LANGUAGES else None


def get_top_language(language_probs: dict[str, float]) -> tuple[str, float]:
    return max(language_probs.items(), key=lambda item: item[1])


def _log_softmax(scores: np.ndarray) -> np.ndarray:
    scores = scores - scores.max(axis=1, keepdims=True)
    return scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))


def _ends_in_repetition(tokens: list[int]) -> bool:
    """Return whether `tokens` ends in at least four repetitions of one n-gram."""
    for period in range(1, len(tokens) // 4 + 1):
        length = max(_REPEATED_TOKENS, 4 * period)
        if len(tokens) >= length and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


def _map_tokens_to_characters(
    offsets: list[tuple[int, int]], edges: np.ndarray, mismatches: np.ndarray, length: int
) -> CharacterAlignment:
    """Divide each token's time span among its characters. A token may also be a partial UTF-8 character."""
    character_alignment = CharacterAlignment(np.full(length, np.inf), np.zeros(length), np.zeros(length))
    for index, (start, stop) in enumerate(offsets):
        characters = slice(max(start - 1, 0), stop - 1)  # offsets include the prepended space
        count = characters.stop - characters.start
        if count > 0:
            times = np.linspace(edges[index], edges[index + 1], count + 1)
            previous_starts: np.ndarray = character_alignment.starts[characters]
            new_starts: np.ndarray = times[:-1]
            character_alignment.starts[characters] = np.minimum(previous_starts, new_starts)
            character_alignment.ends[characters] = times[1:]
            character_alignment.mismatches[characters] += mismatches[index] / count
    return character_alignment


def _read_excerpts(recording: Recording) -> Iterator[np.ndarray]:
    """Unreadable and silent audio is skipped here, and reported when the recording is measured."""
    with suppress(DataError), decode(recording) as file:
        segment = file.get_segment(recording)
        latest_start = max(0, segment.seconds - _EXCERPT_SECONDS)
        for start in dict.fromkeys(position * latest_start for position in _EXCERPT_POSITIONS):
            with suppress(DataError):
                yield (
                    segment.read_audible_waveform(start, start + _EXCERPT_SECONDS).trim_silence().resample(SAMPLE_RATE)
                )
