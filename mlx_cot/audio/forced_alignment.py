"""CTC forced alignment with wav2vec2: word times, and per-word mismatch between transcript and audio."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cot.audio.networks.wav2vec2 import Wav2Vec2
from mlx_cot.errors import format_value
from mlx_cot.runtime.files import read_json
from mlx_cot.runtime.hub import fetch_weight_files, fingerprint_files
from mlx_cot.tokenization.spelling import find_other_readings, list_spellings, spell_words
from mlx_cot.tokenization.words import (
    ANY_BRACKETED_TEXT,
    NO_TAG,
    NON_SPEECH_TAG,
    WordSpan,
    find_words,
    normalize_unicode,
)

SAMPLE_RATE = 16_000
STEP_SAMPLES = 320
STEP_RATE = SAMPLE_RATE / STEP_SAMPLES
WINDOW_STEPS = 800  # attention is quadratic, so long recordings are processed in windows
CONTEXT_STEPS = 100  # on each side of a window
FILES = ("config.json", "vocab.json", "model.safetensors")
_ALIGNER_REQUIREMENTS = f"an aligner is a Wav2Vec2ForCTC model for one language, with {', '.join(FILES)}"

MIN_CONFIDENCE = 0.5
TOO_SHORT = "forced alignment failed: the audio is too short for the transcript"
_WORD_RETRY_MISMATCH = 3.0  # above this, a word's alternative normalizations are tried
_TAG_RETRY_MISMATCH = 12.0  # above this total, other non-speech tag patterns are tried
_MAX_RETRIED_WORDS = 8
_TAG_COST = 0.5  # per step of a non-speech tag in which the model emits a letter


class Alignment(NamedTuple):
    """Words with their (start, end) `spans` in seconds. If `failure` is set, there are no words.

    `confidence` is the mean over words of their letters' mean probability. A word's mismatch is the log likelihood
    ratio of the greedy path to the forced path, over the word and half of each adjacent pause. Unlike confidence,
    it also detects speech that the transcript omits.
    """

    words: tuple[str, ...] = ()
    spans: tuple[tuple[float, float], ...] = ()
    mismatches: tuple[float, ...] = ()
    confidence: float = 0.0
    failure: str | None = None
    readings: tuple[str | None, ...] = ()  # per word, how it was said, if the front end would say it otherwise

    def get_rejection_reason(self, max_mismatch: float) -> str | None:
        """Return the reason to reject this alignment, or None."""
        if self.failure:
            return self.failure
        if self.confidence < MIN_CONFIDENCE:
            return f"forced alignment failed (confidence {self.confidence:.2f})"
        worst = int(np.argmax(self.mismatches))
        if self.mismatches[worst] > max_mismatch:
            location = f"{format_value(self.words[worst])}, at {self.spans[worst][0]:.1f} s"
            mismatch = f"mismatch {self.mismatches[worst]:.1f}"
            return f"forced alignment failed near {location} ({mismatch})"
        return None


class CTCAligner:
    """A wav2vec2 CTC model, by hub name or directory. `alphabet` maps letters to ids; `separator` is the space's id."""

    def __init__(self, name: str) -> None:
        files = fetch_weight_files(name, [FILES], "the aligner")
        config_file, vocab_file, weights_file = files
        config = read_json(config_file)
        vocab = read_json(vocab_file)
        has_one_alphabet = all(isinstance(id, int) for id in vocab.values())
        if config.get("model_type") != "wav2vec2" or not has_one_alphabet:
            raise ValueError(f"unsupported aligner {name!r}: {_ALIGNER_REQUIREMENTS}")
        if np.prod(config["conv_stride"]) != STEP_SAMPLES:
            raise ValueError(f"aligner {name!r} must have a frame rate of {STEP_RATE:g} Hz")

        self.blank: int = config["pad_token_id"]
        self.separator: int | None = vocab.get("|", vocab.get(" "))
        self.alphabet: dict[str, int] = {
            letter: id for letter, id in vocab.items() if len(letter) == 1 and id not in (self.blank, self.separator)
        }
        self.weights_file = weights_file
        self.fingerprint = fingerprint_files(files)
        try:
            self._model = Wav2Vec2(config, weights_file)
            self.log_probs(np.zeros(2 * STEP_SAMPLES, np.float32))  # reads every weight
        except (ValueError, RuntimeError, KeyError) as error:
            raise ValueError(f"the weights of {name!r} are corrupt or incompatible: {_ALIGNER_REQUIREMENTS}") from error

    def log_probs(self, samples: np.ndarray) -> np.ndarray:
        """Log probabilities (steps, ids) for mono samples at `SAMPLE_RATE`. Step i starts at i / `STEP_RATE` s."""
        return self.compute_batch_log_probs([samples])[0]

    def compute_batch_log_probs(self, clips: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return `log_probs` for each of `clips`. A clip longer than `WINDOW_STEPS` is processed in windows."""
        return [
            self._run_model(clip)
            if len(clip) <= WINDOW_STEPS * STEP_SAMPLES
            else np.concatenate(list(self._iterate_windows(clip)))
            for clip in map(_normalize_samples, clips)
        ]

    def _iterate_windows(self, samples: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(samples) // STEP_SAMPLES, WINDOW_STEPS):
            first = max(0, start - CONTEXT_STEPS)
            last = start + WINDOW_STEPS + CONTEXT_STEPS
            with_context = self._run_model(samples[first * STEP_SAMPLES : last * STEP_SAMPLES])
            yield with_context[start - first :][:WINDOW_STEPS]

    def _run_model(self, samples: np.ndarray) -> np.ndarray:
        logits = self._model.compute_logits(mx.array(samples))
        return np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))


def align_transcript(log_probs: np.ndarray, text: str, aligner: CTCAligner, language: str) -> Alignment:
    """Force-align `text`, normalized for `language`, to `log_probs` (steps, ids) from `aligner`."""
    text = normalize_unicode(text)
    hypothesis = decode_ctc_greedy(log_probs, aligner)
    scores = _EmissionScores(log_probs, aligner)
    alignment = _align_words(scores, text, NON_SPEECH_TAG, hypothesis, language)
    # Bracketed text may or may not be spoken.
    if _sum_mismatches(alignment) > _TAG_RETRY_MISMATCH and ANY_BRACKETED_TEXT.search(text):
        others = [
            _align_words(scores, text, tag_pattern, hypothesis, language)
            for tag_pattern in (ANY_BRACKETED_TEXT, NO_TAG)
        ]
        return min([alignment, *others], key=_sum_mismatches)
    return alignment


def decode_ctc_greedy(log_probs: np.ndarray, aligner: CTCAligner) -> str:
    """Return the greedy CTC decoding of `log_probs` (steps, ids)."""
    letters = {id: letter for letter, id in aligner.alphabet.items()} | {aligner.separator: " "}
    best = log_probs.argmax(axis=1)
    is_new = np.diff(best, prepend=-1) != 0
    return "".join(letters.get(id, "") for id in best[is_new].tolist())


def compute_forced_alignment(log_probs: np.ndarray, ids: np.ndarray, blank: int) -> np.ndarray | None:
    """Return the Viterbi path through `log_probs` (steps, alphabet): an index into `ids` per step, or -1 for blank.

    Returns None if there are too few steps. Uses one byte per step and state.
    """
    differs = ids[1:] != ids[:-1]
    if len(log_probs) < len(ids) + np.count_nonzero(~differs):
        return None
    states = np.full(2 * len(ids) + 1, blank)  # the ids, with a blank around each
    states[1::2] = ids
    skip_cost = np.full(len(states), -np.inf)
    skip_cost[3::2][differs] = 0  # the blank between two ids is optional unless they are equal

    backpointers = np.empty((len(log_probs), len(states)), np.int8)  # states advanced: 0, 1 or 2
    scores = np.full(len(states) + 2, -np.inf)  # two unreachable states come first
    scores[2] = 0
    for step, row in enumerate(log_probs):
        stay = scores[2:]
        advance = scores[1:-1]
        skip = scores[:-2] + skip_cost
        best = np.maximum(stay, advance)
        backpointers[step] = np.where(skip > best, 2, advance > stay)
        scores[2:] = np.maximum(best, skip) + row[states]

    ends_on_label = scores[-2] > scores[-1]
    state = len(states) - 2 if ends_on_label else len(states) - 1
    path = np.empty(len(log_probs), np.int64)
    for step in reversed(range(len(log_probs))):
        path[step] = state // 2 if state % 2 else -1
        state -= int(backpointers[step, state])
    return path


def _normalize_samples(samples: np.ndarray) -> np.ndarray:
    return (samples - samples.mean()) / (samples.std() + 1e-7)


def _sum_mismatches(alignment: Alignment) -> float:
    return math.inf if alignment.failure else sum(alignment.mismatches)


class _EmissionScores:
    """CTC log probabilities with the word separator merged into blank, plus a wildcard id that matches any audio.

    Neither "good bye" for "goodbye" nor the audio of a [laugh] tag then counts as a mismatch.
    """

    def __init__(self, log_probs: np.ndarray, aligner: CTCAligner) -> None:
        self.aligner = aligner
        self.wildcard_id = log_probs.shape[1]
        merged = log_probs.copy()
        if aligner.separator is not None:
            blank, separator = log_probs[:, aligner.blank], log_probs[:, aligner.separator]
            blank_or_separator = np.logaddexp(blank, separator)
            merged[:, aligner.blank] = blank_or_separator
        self.best = merged.max(axis=1)
        blank_scores = merged[:, aligner.blank]
        tag_scores = np.maximum(self.best - _TAG_COST, blank_scores)
        self.table = np.column_stack([merged, tag_scores])


def _align_words(
    scores: _EmissionScores, text: str, tag_pattern: re.Pattern[str], hypothesis: str, language: str
) -> Alignment:
    words = find_words(text, tag_pattern)
    if not words:
        return Alignment(failure="the transcript has no words")
    texts = [word.text for word in words]
    alphabet = scores.aligner.alphabet
    spellings = spell_words(texts, alphabet, language, hypothesis)
    if "" in spellings:
        return Alignment(failure=f"the aligner's alphabet cannot spell {format_value(texts[spellings.index('')])}")
    tag_indices = {sum(word.start < tag.start() for word in words) for tag in tag_pattern.finditer(text)}
    best = _align_spellings(scores, words, spellings, tag_indices)
    worst_first = np.argsort(best.mismatches)[::-1].tolist()
    for index in worst_first[:_MAX_RETRIED_WORDS]:
        if best.mismatches[index] <= _WORD_RETRY_MISMATCH:
            continue
        for other in list_spellings(texts[index], alphabet, language, texts[index - 1] if index else ""):
            candidate_spellings = [*spellings[:index], other, *spellings[index + 1 :]]
            candidate = (
                best
                if candidate_spellings == spellings
                else _align_spellings(scores, words, candidate_spellings, tag_indices)
            )
            if _sum_mismatches(candidate) < _sum_mismatches(best):
                best, spellings = candidate, candidate_spellings
    return best if best.failure else best._replace(readings=find_other_readings(text, texts, spellings, language))


def _align_spellings(
    scores: _EmissionScores, words: list[WordSpan], spellings: list[str], tag_indices: set[int]
) -> Alignment:
    """Align one spelling per word. `tag_indices` are the indices of the words that follow a non-speech tag."""
    id_list: list[int] = []
    word_indices: list[int] = []  # the word of each id, or -1 for a non-speech tag
    for index, spelling in enumerate([*spellings, ""]):
        if index in tag_indices:
            id_list.append(scores.wildcard_id)
            word_indices.append(-1)
        letters = spelling.replace(" ", "")
        id_list += [scores.aligner.alphabet[letter] for letter in letters]
        word_indices += [index] * len(letters)
    ids = np.array(id_list)
    path = compute_forced_alignment(scores.table, ids, scores.aligner.blank)
    if path is None:
        return Alignment(failure=TOO_SHORT)

    path_scores = scores.table[np.arange(len(path)), np.where(path < 0, scores.aligner.blank, ids[path])]
    path_word_indices = np.where(path < 0, -1, np.array(word_indices)[path])
    word_steps = [np.flatnonzero(path_word_indices == index) for index in range(len(words))]
    pause_middles = [(before[-1] + 1 + after[0]) // 2 for before, after in pairwise(word_steps)]
    return Alignment(
        words=tuple(word.text for word in words),
        spans=tuple((int(steps[0]) / STEP_RATE, int(steps[-1] + 1) / STEP_RATE) for steps in word_steps),
        mismatches=tuple(np.add.reduceat(scores.best - path_scores, [0, *pause_middles]).tolist()),
        confidence=float(np.mean([np.exp(path_scores[steps]).mean() for steps in word_steps])),
    )
