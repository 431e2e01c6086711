"""Mamba-CoT-TTS's repetition guard: 10 of a full window's 189 (frame, distance) pairs, for 24 consecutive frames."""

import json

import numpy as np
import pytest
from support import require_shared

import mlx_cot as cot
from mlx_cot.generation.decode import StepProbabilities
from mlx_cot.generation.generator import resolve_generation_config
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.generation.stopping import FrameLimits, RepetitionDetector, StoppingCriteria
from mlx_cot.models.base import ReasoningBlock
from mlx_cot.models.mamba_cot import PAUSE_CODES
from mlx_cot.models.utterance import FrameSequenceState


@pytest.fixture(scope="module")
def model(release):
    return cot.load_model(release("mamba-cot-hybrid")[1], lazy=True)


@pytest.fixture(scope="module")
def config(model):
    return resolve_generation_config(model, SamplingOptions())


def make_window(match_count):
    """32 codes, of which the last `match_count` repeat with period 8. Up to 8, each is one matching pair."""
    codes = list(range(32))
    for index in range(32 - match_count, 32):
        codes[index] = codes[index - 8]
    return codes


@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        (make_window(9), False),
        (make_window(10), True),
        ([*range(10, 34), *[1, 2] * 4], True),  # 6 repeating frames, but 12 pairs
        ([1, 2] * 15, False),  # the window is not full
        ([7] * 40, False),  # a sustained phone
        ([*range(9)] * 5, False),  # the period exceeds the maximum distance
    ],
)
def test_threshold_is_ten_matching_pairs_in_a_full_window(config, codes, expected):
    detector = RepetitionDetector(config)
    detector.update_state(codes)
    assert detector.is_looping == expected


def test_disabled_guard_detects_nothing(model):
    detector = RepetitionDetector(resolve_generation_config(model, SamplingOptions(guards=False)))
    detector.update_state([1, 2] * 20)
    assert not detector.is_looping


def test_real_recordings_are_not_truncated(config):
    rows = map(json.loads, require_shared("data/allison.jsonl").read_text().splitlines())
    recordings = [
        row["speech_tokens"] for row in rows if len(row["speech_tokens"]) >= 55
    ]  # long enough to be truncated
    assert len(recordings) > 40
    for codes in recordings:
        detector = RepetitionDetector(config)
        for frame_count in range(1, len(codes) + 1):
            detector.update_state(codes[:frame_count])
            assert not detector.limit_exceeded


def make_sequence(model, config, min_frames):
    stopping = StoppingCriteria(config, FrameLimits(min_frames, 200, is_min_enforced=True))
    return FrameSequenceState(model, stopping, np.random.default_rng(0), ReasoningBlock())


def feed_codes(sequence, codes):
    for code in codes:
        if not sequence.is_finished:
            sequence.accept_step([code] * sequence.level_count, StepProbabilities(stop=0, word_advance=0))


@pytest.mark.parametrize(("min_frames", "expected_frame_count"), [(20, 55), (80, 80)])
def test_loop_is_truncated_after_24_frames_but_not_before_the_minimum_length(
    model, config, min_frames, expected_frame_count
):
    sequence = make_sequence(model, config, min_frames)
    feed_codes(sequence, [1, 2] * 100)
    assert (sequence.is_finished, sequence.stopped, len(sequence.frames)) == (True, False, expected_frame_count)


def test_rewind_restarts_detection(model, config):
    sequence = make_sequence(model, config, min_frames=100)
    feed_codes(sequence, [1, 2] * 20 + [PAUSE_CODES[0]] * 10)
    assert (len(sequence.frames), sequence.stopping.repetition.is_looping) == (40, False)
    feed_codes(sequence, [1, 2] * 4 + [1])
    assert not sequence.stopping.repetition.is_looping
    feed_codes(sequence, [2])
    assert sequence.stopping.repetition.is_looping
