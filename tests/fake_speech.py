"""Tones that stand for words or music, and fake ASR and CTC models that recognize them."""

import re

import numpy as np

from mlx_cot.audio.asr import CharacterAlignment, EncodedWindow, Transcription
from mlx_cot.audio.waveform import Waveform, find_runs

RATE = 16_000
MUSIC_HERTZ = 2000
WORDS = ["Где", "мой", "дом?", "Он", "там.", "Вот", "твой", "сад!"]
TEXTS = ["Где мой дом?", "Он там.", "Вот твой сад!"]


def speech(text):
    """Words of 0.3 s, 0.06 s apart, and 0.4 s more after a sentence."""
    parts = []
    for word in text.split():
        hertz = 150 + 20 * WORDS.index(word)
        parts += [0.2 * np.sin(2 * np.pi * hertz * np.arange(4800) / RATE), np.zeros(960 + 6400 * (word[-1] in ".?!"))]
    return np.concatenate(parts)


def make_music(seconds):
    """`FakeASR` raises IndexError on it, so a test fails if it reaches the ASR model."""
    return 0.2 * np.sin(2 * np.pi * MUSIC_HERTZ * np.arange(seconds * RATE) / RATE)


class FakeASR:
    """Like the real one, it takes a short sound for another language, and is sure of it."""

    def __init__(self):
        self.seconds = []

    def encode_short_window(self, samples):
        self.seconds.append(len(samples) / RATE)
        runs = find_runs(Waveform(samples, RATE).compute_block_levels() > -30)
        peaks = [np.abs(np.fft.rfft(samples[a * 320 : b * 320], RATE)).argmax() for a, b in runs]
        return EncodedWindow(
            [(WORDS[round((peak - 150) / 20)], run) for peak, run in zip(peaks, runs, strict=True)], len(samples) / RATE
        )

    def detect_languages(self, windows):
        return [{"ru": 0.95, "fi": 0.05} if window.seconds > 2 else {"ru": 0.05, "fi": 0.95} for window in windows]

    def transcribe(self, windows, languages):
        texts = [" ".join(word for word, _ in window.encoder_output) for window in windows]
        return [
            Transcription(text if code == "ru" else "Hyvää päivää", 0.9, 0)
            for text, code in zip(texts, languages, strict=True)
        ]

    def align_text(self, window, language, text):
        starts, ends = np.zeros((2, len(text)))
        for word, (_, run) in zip(re.finditer(r"\S+", text), window.encoder_output, strict=False):
            starts[word.start() : word.end()], ends[word.start() : word.end()] = np.array(run) / 50 - 0.06
        return CharacterAlignment(starts, ends, np.full(len(text), 0.0 if language == "ru" else 9.0))


class FakeAligner:
    blank, separator, alphabet, fingerprint = 0, None, {"A": 1, "B": 2}, "stand-in"

    def compute_batch_log_probs(self, clips):
        """Emits letters on every tone but that of `make_music`."""
        outputs = []
        for clip in clips:
            probabilities = np.tile([[0.01, 0.8, 0.19], [0.01, 0.19, 0.8]], (len(clip) // 640, 1))
            frames = clip[: len(probabilities) * 320].reshape(-1, 320)
            is_music = np.abs(np.fft.rfft(frames)).argmax(axis=1) == MUSIC_HERTZ // 50
            probabilities[is_music | (frames.std(axis=1) < 0.01)] = [0.9, 0.05, 0.05]
            outputs.append(np.log(probabilities))
        return outputs
