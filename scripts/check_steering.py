"""Measure how often an edit to one word of the plan moves that word in the audio, and what it costs in WER.

    python scripts/check_steering.py [MODEL] [--texts FILE]

Each sentence is generated once as it is, and once for each of a pitch, a duration and an energy edit, with one seed.
The edited word is drawn from those of at least four letters whose bin can move in the edit's direction. It is measured
in the decoded audio by forced alignment. A word that stays equal or cannot be measured has not moved.

The control is another word of the same audio, which was not edited. The exit status is 1 if a goal is missed.
"""

import argparse
import json
import math
import random
import sys
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mlx_cot as cot
from mlx_cot.audio.features import Prosody
from mlx_cot.evaluation.adherence import FEATURES, WordMeasurer
from mlx_cot.evaluation.asr import AudioCache, CachedASR
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.evaluation.wer import count_errors
from mlx_cot.generation.speech import Speech
from mlx_cot.plan import DURATION_BINS, ENERGY_BINS, PITCH_BINS
from mlx_cot.tokenization.documents import read_lines

MIN_SUCCESS_RATE, MAX_WER_INCREASE = 0.9, 0.03
MIN_LETTER_COUNT = 4
# By feature, in the order of FEATURES.
TERMS = (("lower", "higher"), ("shorter", "longer"), ("softer", "louder"))
BIN_COUNTS = (PITCH_BINS, DURATION_BINS, ENERGY_BINS)


class Trial(NamedTuple):
    original: Speech
    feature: int
    is_increase: bool
    word_index: int
    control_index: int


def sample_trials(originals: Sequence[Speech], count: int) -> list[Trial]:
    """Return `count` trials, in which each feature's direction alternates from sentence to sentence."""
    rng, trials = random.Random(0), []
    for index, original in enumerate(islice(cycle(originals), count)):
        for feature, bin_count in enumerate(BIN_COUNTS):
            is_increase = (index + index // len(originals) + feature) % 2 == 0
            candidates = [
                word_index
                for word_index, (word, bins, _) in enumerate(original.words)
                if len(word) >= MIN_LETTER_COUNT and bins[feature] not in (None, is_increase * (bin_count - 1))
            ]
            if len(candidates) >= 2:
                trials.append(Trial(original, feature, is_increase, *rng.sample(candidates, 2)))
    return trials[:count]


def get_word_value(prosody: Prosody | None, feature: int, word_index: int) -> float:
    """Return a word's pitch (Hz), duration (s) or energy (dB), or NaN if it could not be measured."""
    if prosody is None:
        return np.nan
    start, end = prosody.alignment.spans[word_index]
    pitch = prosody.word_pitches[word_index] or np.nan
    return (pitch, round(end - start, 3), prosody.word_energies[word_index])[feature]


def summarize_differences(differences: np.ndarray) -> dict[str, Any]:
    """Summarize `differences` (trials, 2) of the edited and the control word, positive in the edit's direction."""
    moved, control_moved = (differences > 0).sum(axis=0).tolist()
    unmeasured = int(np.isnan(differences[:, 0]).sum())
    return {"edits": len(differences), "moved": moved, "unmeasured": unmeasured, "control_moved": control_moved}


def compute_wer(asr: CachedASR, speeches: Sequence[Speech]) -> float:
    hypotheses = asr.transcribe_speech(speeches, ["en"] * len(speeches))
    errors = [count_errors(speech.prompt, text) for speech, text in zip(speeches, hypotheses, strict=True)]
    return float(np.divide(*np.sum(errors, axis=0)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="starter")
    parser.add_argument("--texts", type=Path, help="English sentences, one per line (default: the bundled sample's)")
    parser.add_argument("--edits", type=int, default=100)
    parser.add_argument("--asr", default="openai/whisper-base")
    arguments = parser.parse_args(argv)
    sample_texts = [json.loads(line)["prompt"] for line in Path(cot.SAMPLE).read_bytes().splitlines()]

    generator = cot.Generator.load(arguments.model)
    trials = sample_trials(generator(read_lines(arguments.texts) if arguments.texts else sample_texts), arguments.edits)
    originals = [trial.original for trial in trials]
    edited = generator(
        [
            {"text": trial.original.prompt, "change": {trial.word_index + 1: TERMS[trial.feature][trial.is_increase]}}
            for trial in trials
        ]
    )

    options, audio_cache = EvaluateOptions(asr=arguments.asr, language="en"), AudioCache()
    measurer = WordMeasurer(options, audio_cache, max_mismatch=math.inf)  # WER accounts for mispronounced words
    prosodies = [measurer.measure_prosodies(speeches, ["en"] * len(trials)) for speeches in (originals, edited)]
    differences = np.array(
        [
            [
                (get_word_value(after, trial.feature, index) - get_word_value(before, trial.feature, index))
                * (1 if trial.is_increase else -1)
                for index in (trial.word_index, trial.control_index)
            ]
            for trial, before, after in zip(trials, *prosodies, strict=True)
        ]
    )
    report: dict[str, Any] = summarize_differences(differences)
    for feature, name in enumerate(FEATURES):
        selected = differences[[trial.feature == feature for trial in trials]]
        median, control_median = np.nanmedian(selected, axis=0).round(2).tolist()
        report[name] = summarize_differences(selected) | {"median": median, "control_median": control_median}

    asr = CachedASR(options, audio_cache)
    report |= {"wer": compute_wer(asr, originals), "edited_wer": compute_wer(asr, edited)}
    print(json.dumps(report))
    is_steerable = report["moved"] >= MIN_SUCCESS_RATE * report["edits"]
    return int(not is_steerable or report["edited_wer"] - report["wer"] > MAX_WER_INCREASE)


if __name__ == "__main__":
    sys.exit(main())
