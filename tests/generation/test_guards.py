import dataclasses

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlx_cot as cot
from mlx_cot.generation import sampling
from mlx_cot.generation.generator import resolve_generation_config
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.generation.stopping import FrameLimits, RepetitionDetector, SilenceGuard, StoppingCriteria
from mlx_cot.migrations.checkpoint import migrate_model_config
from mlx_cot.models.base import GenerationConfig
from mlx_cot.models.mamba_cot import PAUSE_CODES
from mlx_cot.tokenization.sentences import split_text
from mlx_cot.tokenization.words import list_plan_words
from mlx_cot.training.model_setup import create_model
from mlx_cot.training.options import TrainOptions


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, 0, 1, [0.1, 0.5, 0.15, 0.25, 0]),
        (0, 0, 1, [0, 1, 0, 0, 0]),
        (0.5, 9, 1, np.array([0.01, 0.25, 0.0225, 0.0625, 0]) / 0.345),
        (1, 2, 1, [0, 2 / 3, 0, 1 / 3, 0]),
        (1, 0, 0.8, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9, 0]),
        (1, 0, 0, [0, 1, 0, 0, 0]),
    ],
)
def test_sampler_distribution_matches_options(temperature, top_k, top_p, expected):
    uniforms = mx.linspace(0, 1 - 2**-24, 1000)
    logits = mx.tile(mx.array([0.1, 0.5, 0.15, 0.25, 0]).log(), (1000, 1))
    classes = sampling.sample_top_k_top_p(logits, mx.full(1000, temperature), top_k, mx.array(top_p), uniforms)
    np.testing.assert_allclose(np.bincount(classes, minlength=5) / 1000, expected, atol=0.003)
    assert classes.max() < 4


def test_repetition_penalty_applies_once_per_code():
    logits = sampling.apply_repetition_penalty(mx.array([[4.0, -4, 2, 8]]), mx.array([[-1, 1, 0, 0]]), mx.array([2.0]))
    assert logits.tolist() == [[2, -8, 2, 8]]


@pytest.mark.parametrize(
    ("config", "codes", "expected"),
    [
        ({}, [7] * 40, True),
        ({}, [1, 2, 3] * 15, True),
        ({}, [*range(30), *[7] * 12], False),
        ({"loop_distances": range(0)}, [7] * 40, False),
    ],
)
def test_loop_is_detected_and_exceeds_limit(config, codes, expected):
    detector = RepetitionDetector(GenerationConfig(**config))
    for _ in range(24):
        assert not detector.limit_exceeded
        detector.update_state(codes)
    assert (detector.is_looping, detector.limit_exceeded) == (expected, expected)


def test_long_pause_is_rewound_three_times_then_interrupted():
    guard, codes = SilenceGuard([0]), [5, 5, *[0] * 10]
    assert guard.check_pause(codes[:-1], last_word_start=50) == 0
    assert [guard.check_pause(codes, last_word_start=50) for _ in range(4)] == [10, 10, 10, 0]
    assert (guard.is_pause_banned(12), guard.is_pause_banned(13), guard.has_ended) == (True, False, False)
    final_guard = SilenceGuard([0])
    assert (final_guard.check_pause(codes, last_word_start=1), final_guard.has_ended) == (0, True)


@pytest.mark.filterwarnings("ignore:the model")
def test_pretrained_model_enforces_length_window_and_continues_after_rewind(release):
    generator = cot.Generator.load(release("mamba-cot-hybrid")[1], compile=False)
    config = resolve_generation_config(generator.model, SamplingOptions(top_p=0.5))
    assert (config.temperature, config.top_p, config.stop_threshold) == ((0.7, 0.8, 0.7), 0.5, 0.02)
    plan = [{"pitch_bin": 3, "dur_bin": 9, "energy_bin": 1}] * 2
    keywords = {"pace": "slow", "plan": plan, "temperature": 0, "repetition_penalty": 1}
    assert len(generator("Go on", stop_threshold=0, guards=False, **keywords).codes) == int(0.8 * 2 * 13.432 / 0.66)

    # A head that always predicts a pause code unless those are banned.
    head = generator.model.heads.outputs[0]
    head.bias = mx.zeros(4096).at[PAUSE_CODES[0]].add(1000)
    other, speech = generator(["Another text here", "Go on"], **keywords | {"plan": None, "max_frames": 24})
    assert not set(speech.codes[:10, 0]) & set(PAUSE_CODES)
    assert speech.codes.tolist() == generator("Go on", **keywords | {"plan": None, "max_frames": 24}).codes.tolist()
    assert other.codes[10, 0] not in PAUSE_CODES


def test_split_text_prefers_sentence_then_clause_boundaries():
    text = "Dr. Lee left. Was it late? It was, and the last boat had gone, long before they came down to the quay"
    assert split_text(text, len, 30) == [
        "Dr. Lee left. Was it late?",
        "It was,",
        "and the last boat had gone,",
        "long before they came",
        "down to the quay",
    ]
    assert split_text("潮退了。船走了。", len, 5) == ["潮退了。", "船走了。"]


@given(
    st.lists(st.sampled_from(["ab", "Mr.", "c.", "de,", "--", "潮。", "\n", '"f!"', "7.5"]), min_size=1),
    st.integers(4, 30),
)
def test_split_text_keeps_all_words_in_nonempty_chunks(words, limit):
    text = " ".join(["go", *words])
    chunks = split_text(text, len, limit)
    assert [word for chunk in chunks for word in list_plan_words(chunk)] == list_plan_words(text)
    assert all(list_plan_words(chunk) for chunk in chunks)
    assert all(len(chunk.rstrip("-。\n ")) <= limit or "--" in chunk or "。" in chunk for chunk in chunks)


@pytest.mark.parametrize(
    ("stop_source", "frame_count", "probability", "is_at_last_word", "expected"),
    [
        ("model", 0, 1, True, False),
        ("model", 5, 1, False, False),
        ("model", 5, 0.6, True, True),
        ("model", 30, 0.4, True, False),
        ("model", 5, 0.9, None, False),
        ("model", 5, 0.96, None, True),
        ("model", 10, 0.6, None, True),
        ("model", 16, 0.06, None, True),
        ("planned_length", 9, 1, None, False),
        ("planned_length", 10, 0, None, True),
    ],
)
def test_stop_decision(stop_source, frame_count, probability, is_at_last_word, expected):
    stopping = StoppingCriteria(GenerationConfig(stop_source=stop_source), FrameLimits(1, 99, expected_frames=10))
    assert stopping.check_stop_probability(probability, frame_count, is_at_last_word) == stopping.stopped == expected


@pytest.mark.parametrize(
    ("plan_dropout", "expected"), [(0, "planned_length"), (0.3, "model_without_plan"), (1, "model")]
)
def test_migrated_format_1_config_selects_stop_source(dataset, plan_dropout, expected):
    model = create_model(dataset("aligned"), TrainOptions(model="tiny"))
    model.statistics = dataclasses.replace(model.statistics, plan_dropout=plan_dropout)
    assert model.generation_config.stop_source == "model"
    stored = vars(model.config) | {"text_on_frames": True}
    del stored["plan_leaks_stop"]
    model.config = model.config_type(**migrate_model_config({"family": "utterance", "config": stored}))
    assert model.generation_config.stop_source == expected
