"""Synthesize sentences with Piper, with known word times and varied prosody.

In half of the sentences, some words get another duration, pitch or energy than Piper would give them. A model cannot
predict these from the text, so it must learn to read them from the plan.
"""

import difflib
import functools
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import parselmouth
import soxr
from parselmouth.praat import call

from mlx_cot.audio.features import Prosody, measure_prosody
from mlx_cot.audio.forced_alignment import SAMPLE_RATE, Alignment
from mlx_cot.audio.waveform import Waveform
from mlx_cot.runtime.hub import download_files
from mlx_cot.tokenization.symbols import load_espeak
from mlx_cot.tokenization.words import list_plan_words

PIPER_REPOSITORY = "rhasspy/piper-voices"
PIPER_MODELS = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
}
PIPER_RATE, PIPER_HOP, OUTPUT_RATE = 22_050, 256, 24_000
EDITED_WORD_FRACTION = 0.2
_SEPARATORS = ' ,.;:!?"()'


class Speaker(NamedTuple):
    """A Piper `model`, resampled so that its pitch and formants are scaled by `scale`, and its share of the rows."""

    model: str
    scale: float
    share: float


SPEAKERS = {
    "ljspeech": Speaker("ljspeech", 1.0, 0.62),
    "john": Speaker("john", 1.0, 0.16),
    "ljspeech-low": Speaker("ljspeech", 0.88, 0.11),
    "john-high": Speaker("john", 1.15, 0.11),
}


class Utterance(NamedTuple):
    text: str
    speaker: str
    prosody: Prosody
    samples: np.ndarray  # at OUTPUT_RATE


class PiperModel:
    """A Piper model whose graph is patched to take a duration factor for each phoneme id, and to return durations."""

    def __init__(self, path: Path) -> None:
        self.phoneme_ids = json.loads(Path(f"{path}.json").read_bytes())["phoneme_id_map"]
        model = onnx.load(path)
        graph = model.graph
        index, ceiling = next((index, node) for index, node in enumerate(graph.node) if node.op_type == "Ceil")
        scaling = onnx.helper.make_node("Mul", [ceiling.input[0], "duration_factors"], ["scaled_durations"])
        ceiling.input[0] = "scaled_durations"
        graph.output.append(onnx.helper.make_tensor_value_info(ceiling.output[0], onnx.TensorProto.FLOAT, None))
        graph.input.append(onnx.helper.make_tensor_value_info("duration_factors", onnx.TensorProto.FLOAT, [None]))
        graph.node.insert(index, scaling)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def synthesize_ids(self, ids: list[int], duration_factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the samples, and each id's duration in samples."""
        inputs = {
            "input": np.array([ids]),
            "input_lengths": np.array([len(ids)]),
            "scales": np.float32([0.4, 1.0, 0.4]),  # acoustic noise, length scale, duration noise
            "duration_factors": np.float32(duration_factors),
        }
        samples, hops = self.session.run(None, inputs)
        return samples.ravel(), hops.ravel() * PIPER_HOP


@functools.cache
def load_piper_model(name: str) -> PiperModel:
    file = PIPER_MODELS[name]
    return PiperModel(download_files(PIPER_REPOSITORY, [file, f"{file}.json"]) / file)


def synthesize_utterance(seed: int, speaker_name: str, text: str) -> Utterance | None:
    """Return `text` as spoken by `speaker_name`, or None if one of its words has no phonemes."""
    rng, speaker = np.random.default_rng(seed), SPEAKERS[speaker_name]
    model, words = load_piper_model(speaker.model), list_plan_words(text)
    ids, word_indices = encode_phonemes(model, text, words)
    if len(set(word_indices) - {-1}) != len(words):
        return None

    is_edited = rng.random() < 0.5
    octaves = np.append(sample_word_edits(rng, len(words), -0.6, 1.0) * is_edited, 0)
    length_scale = speaker.scale * rng.uniform(0.85, 1.2)
    samples, durations = model.synthesize_ids(ids, length_scale * 2 ** octaves[word_indices])
    rate = round(PIPER_RATE * speaker.scale)
    edges = np.cumsum([0, *durations.tolist()]) / rate
    spans = np.array([edges[np.flatnonzero(word_indices == index)[[0, -1]] + [0, 1]] for index in range(len(words))])
    samples = soxr.resample(samples, rate, OUTPUT_RATE)

    if is_edited:
        if rng.random() < 0.7:
            samples = shift_pitch(samples, spans, rng.normal(0, 1.2) + sample_word_edits(rng, len(words), -5, 6))
        samples = apply_gains(samples, spans, sample_word_edits(rng, len(words), -8, 6))
    level = 0.07 * 10 ** (rng.normal(0, 1.5) / 20)
    waveform = Waveform(np.clip(samples * level / samples.std(), -1, 1).astype(np.float32), OUTPUT_RATE)
    alignment = Alignment(tuple(words), tuple(map(tuple, spans.round(3).tolist())))
    prosody = measure_prosody(waveform, waveform.resample(SAMPLE_RATE), text, alignment)
    return Utterance(text, speaker_name, prosody, waveform.samples)


def encode_phonemes(model: PiperModel, text: str, words: list[str]) -> tuple[list[int], np.ndarray]:
    """Return Piper's input ids for `text`, and each id's index in `words`, or -1 for a separator."""
    sentence, *isolated = load_espeak("en-gb").phonemize([text, *words], strip=True)
    # espeak-ng joins some words, such as "of the", so the sentence is aligned to the isolated words' phonemes.
    isolated_indices = [index for index, phonemes in enumerate(isolated) for _ in f"{phonemes} "]
    matcher = difflib.SequenceMatcher(None, sentence, " ".join(isolated), autojunk=False)
    indices = np.zeros(len(sentence), int)
    for _, start, stop, first, last in matcher.get_opcodes():
        sources = np.linspace(first, last, stop - start, endpoint=False).astype(int)
        indices[start:stop] = np.take(isolated_indices, sources, mode="clip")

    table = model.phoneme_ids
    ids, word_indices = [*table["^"], *table["_"]], [-1, -1]
    for symbol, index in zip(sentence, indices.tolist(), strict=True):
        if symbol in table:
            ids += [*table[symbol], *table["_"]]
            word_indices += [-1 if symbol in _SEPARATORS else index] * 2
    return [*ids, *table["$"]], np.array([*word_indices, -1])


def sample_word_edits(rng: np.random.Generator, word_count: int, low: float, high: float) -> np.ndarray:
    return np.where(rng.random(word_count) < EDITED_WORD_FRACTION, rng.uniform(low, high, word_count), 0)


def shift_pitch(samples: np.ndarray, spans: np.ndarray, semitones: np.ndarray) -> np.ndarray:
    """Shift the F0 of each (start, end) of `spans` by its `semitones`, with Praat's PSOLA."""
    manipulation = call(parselmouth.Sound(samples.astype(float), OUTPUT_RATE), "To Manipulation", 0.01, 60, 500)
    tier = call(manipulation, "Extract pitch tier")
    boundaries = [0, *(spans[:-1, 1] + spans[1:, 0]) / 2, len(samples) / OUTPUT_RATE]
    for start, end, shift in zip(boundaries, boundaries[1:], semitones, strict=False):
        call(tier, "Multiply frequencies", start, end, 2 ** (shift / 12))
    call([tier, manipulation], "Replace pitch tier")
    return call(manipulation, "Get resynthesis (overlap-add)").values[0, : len(samples)]


def apply_gains(samples: np.ndarray, spans: np.ndarray, decibels: np.ndarray) -> np.ndarray:
    """Amplify each (start, end) of `spans` by its `decibels`, with ramps between the spans."""
    margins = np.minimum(0.015, np.diff(spans) / 4) * [1, -1]
    gains = np.interp(np.arange(len(samples)) / OUTPUT_RATE, (spans + margins).ravel(), np.repeat(decibels, 2))
    return samples * 10 ** (gains / 20)
