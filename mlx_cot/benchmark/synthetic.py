"""Synthetic rows of random codes and words, for benchmarks."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlx_cot.corpus.rows import dialogue_row, speech_row
from mlx_cot.plan import PlanWord, get_duration_bin

_WORDS = "a the of and to in rain boats harbour evening came went slowly quiet lantern over grey stones we you".split()  # noqa: SIM905
_MAX_FRAMES = 900
_FISH_CODEBOOK_SIZES = (4096, *[1024] * 9)


class CorpusShape(NamedTuple):
    """The length distribution and codebook sizes of a synthetic corpus."""

    median_words: int
    spread: float  # standard deviation of the log word count
    frames_per_word: float
    codebook_sizes: tuple[int, ...]
    reasoning_words: int = 36
    speakers: int = 4000


SHAPES = {
    "recipe": CorpusShape(18, 0.55, 8.4, _FISH_CODEBOOK_SIZES),
    "short": CorpusShape(5, 0.7, 5, (2048,) * 8),
    "long": CorpusShape(80, 0.35, 8.4, _FISH_CODEBOOK_SIZES),
    "single": CorpusShape(18, 0.55, 19, (2048,)),
    "dialogue": CorpusShape(18, 0.55, 4.5, (1024,) * 32),
}


class SyntheticRowGenerator:
    def __init__(self, shape: CorpusShape, seed: int = 0) -> None:
        self._shape, self._rng = shape, np.random.default_rng(seed)

    def make_speech_row(self) -> dict[str, Any]:
        shape, rng = self._shape, self._rng
        prompt, codes = self._make_utterance()
        durations = 1 + rng.poisson(shape.frames_per_word / 2, len(prompt.split()))
        bins = rng.integers((16, 8), size=(len(durations), 2)).tolist()
        plan = [
            (PlanWord(pitch, get_duration_bin(frames), energy), frames)
            for (pitch, energy), frames in zip(bins, durations.tolist(), strict=True)
        ]
        reasoning, speaker = self._make_text(shape.reasoning_words), int(rng.integers(shape.speakers))
        return speech_row(prompt, codes, speaker_id=speaker, reasoning=reasoning, tags={"pace": "slow"}, plan=plan)

    def make_dialogue_row(self) -> dict[str, Any]:
        roles = ["user", "assistant"] * int(self._rng.integers(1, 4))
        return dialogue_row([(role, *self._make_utterance()) for role in roles], self._make_utterance()[1])

    def _make_text(self, word_count: int) -> str:
        return " ".join(_WORDS[index] for index in self._rng.integers(len(_WORDS), size=word_count))

    def _make_utterance(self) -> tuple[str, np.ndarray]:
        median, spread, frames_per_word, sizes, *_ = self._shape
        word_count = min(int(median * np.exp(self._rng.normal(0, spread))) + 1, int(_MAX_FRAMES / frames_per_word))
        return self._make_text(word_count), self._rng.integers(
            sizes, size=(int(word_count * frames_per_word), len(sizes))
        )


def write_corpus(path: Path, shape: str, rows: int, seed: int = 0) -> None:
    """Write `rows` random rows of the shape `SHAPES[shape]` to `path`, as JSONL."""
    row_generator = SyntheticRowGenerator(SHAPES[shape], seed)
    make_row = row_generator.make_dialogue_row if shape == "dialogue" else row_generator.make_speech_row
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(make_row()) + "\n" for _ in range(rows))
