"""The duration-based family: word timing, tied codebooks, training and decoding."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_same_losses
from support import require_download, require_module

import mlx_cot as cot
from mlx_cot.codecs import SoundCodec, sound_codec
from mlx_cot.layouts.word_timing import align_frames, compute_timing
from mlx_cot.models import duration
from mlx_cot.nn.convolution import ConvolutionStack
from mlx_cot.nn.tied_codebooks import AcousticRegressor, Codebooks
from mlx_cot.plan import get_duration_bin
from mlx_cot.tokenization.symbols import resolve_phoneme_language, split_symbols
from mlx_cot.tokenization.verbalization import detect_language

CODE_OF_LETTER = {"a": 1, "b": 2, "c": 3}
HIGH_PITCH_OFFSET, PAUSE_CODE = 4, 0
TEXTS = ["ab c", "ba, ca", "c ab a", "bc a", "ca, b", "a bc", "cb ac b", "b, a"]


def make_timed_row(text, high_word):
    """Each letter lasts two frames and a comma adds a pause of three. Level 1 encodes the word's pitch."""
    frames, words = [[PAUSE_CODE, 0]], []
    for index, word in enumerate(text.split()):
        is_high, letters = index == high_word, word.rstrip(",")
        length = 2 * len(letters)
        bins = {"pitch_bin": 14 if is_high else 3, "dur_bin": get_duration_bin(length), "energy_bin": 4}
        words.append(bins | {"dur_frames": length, "start_frame": len(frames)})
        frames += [[CODE_OF_LETTER[letter], 1 + is_high * HIGH_PITCH_OFFSET] for letter in letters for _ in range(2)]
        frames += [[PAUSE_CODE, 0]] * 3 * word.endswith(",")
    first_level, second_level = np.transpose(frames).tolist()
    return {
        "prompt": text,
        "plan": words,
        "pace": "slow",
        "speech_tokens": first_level,
        "residual_codes": [second_level],
    }


ROWS = [make_timed_row(text, high_word) for text in TEXTS for high_word in (0, 1, None)]


def open_rows(rows=ROWS, **options):
    return cot.FrameDataset(rows, tokenizer="bytes", **options)


@pytest.fixture(scope="module")
def generator(tmp_path_factory):
    options = {"steps": 150, "learning_rate": 0.005, "batches": {"batch_size": 12}, "save_every": 1000}
    return cot.Generator(cot.Trainer(open_rows(), tmp_path_factory.mktemp("run"), model="tiny", **options).run())


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 40)), min_size=1), st.integers(1, 50), st.booleans())
def test_timing_covers_every_frame_once(words, frame_count, has_starts):
    durations, starts = np.transpose(words)
    timing = compute_timing(durations, starts if has_starts else None, frame_count)
    assert (timing.shape, timing.sum(), timing.min() >= 0) == ((1 + len(words), 2), frame_count, True)
    spans = split_symbols(" ".join(["word"] * len(words))).spans
    alignment = align_frames(spans, timing)
    assert len(alignment.words) == frame_count
    assert (np.diff(alignment.positions) >= 0).all()
    assert (abs(alignment.positions - spans[alignment.words].mean(axis=1)) <= 2.5).all()


@pytest.mark.parametrize("cot_mode", ["none", "full"])
def test_word_timing_has_the_pauses_in_every_mode(cot_mode):
    data = open_rows([make_timed_row("ba, c", None), ROWS[0] | {"plan": None}], cot_mode=cot_mode)
    assert data.get_word_timing(0).tolist() == [[0, 1], [4, 3], [2, 0]]
    assert len(data.get_word_timing(1)) == len(data.get_word_timing(-1)) == 0


def test_stepping_a_causal_stack_equals_a_whole_pass():
    stack, x = ConvolutionStack(8, [(0, 1, 2), (0, 5)], 8), mx.random.normal((2, 9, 8))
    cache = stack.create_cache()
    stepped = mx.stack([stack.step(x[:, position], cache) for position in range(9)], axis=1)
    assert mx.allclose(stepped, stack(x), atol=1e-5)


def test_generated_frames_spell_the_text_with_its_pauses(generator):
    assert generator.model.family == "duration"
    for text, speech in zip(TEXTS, generator(TEXTS, temperature=0), strict=True):
        assert speech.codes[:, 0].tolist() == make_timed_row(text, None)["speech_tokens"]
        assert (speech.tags["pace"], speech.stopped) == ("slow", True)


def test_edit_changes_only_its_word(generator):
    row = make_timed_row("c ab a", None)
    speech = generator("c ab a", plan=row["plan"], change={"ab": "much higher"}, temperature=0)
    assert speech.codes[:, 1].tolist() == make_timed_row("c ab a", 1)["residual_codes"][0]
    before, after = (generator("c ab a", seed=3, change=change) for change in ({}, {"ab": "longer"}))
    assert after.durations[1] > before.durations[1]
    assert (after.plan[::2], after.durations[::2]) == (before.plan[::2], before.durations[::2])
    assert len(after.codes) - len(before.codes) == after.durations[1] - before.durations[1]


def test_speech_is_the_same_alone_in_a_batch_and_as_a_stream(generator):
    options = {"temperature": 2.0, "seed": 1}
    assert [len(chunk.codes) for chunk in generator.stream("cb ac b", temperature=0)] == [4, 7]
    for text, batched in zip(TEXTS[:3], generator(TEXTS[:3], **options), strict=True):
        assert generator(text, **options).row() == batched.row()
        assert (
            np.concatenate([chunk.codes for chunk in generator.stream(text, **options)]).tolist()
            == batched.codes.tolist()
        )


def test_max_frames_truncates(generator):
    with pytest.warns(UserWarning, match="max_frames=2"):
        speech = generator("ab c", max_frames=2)
    assert (len(speech.codes), speech.stopped) == (2, False)


def test_without_a_plan_words_are_still_aligned(tmp_path):
    model = cot.Trainer(open_rows(cot_mode="none"), tmp_path, model="tiny", steps=1).run()
    data = open_rows(cot_mode="none")
    inputs = model.prepare_batch(model.add_row_inputs(data.collate([3]), data))
    assert inputs["plan"][0, :3].tolist() == [[-1, -1, -1, 1], [-1, 4, -1, 3], [-1, 4, -1, 0]]
    speech = cot.Generator(model)("ab c")
    assert (speech.plan, speech.tags, len(speech.codes) >= 2) == ([], {}, True)


def test_micro_batching_does_not_change_the_losses(tmp_path):
    for name, batch_size, accumulate in (("whole", 24, 1), ("split", 8, 3)):
        batches = {"batch_size": batch_size, "shuffle": False}
        cot.Trainer(open_rows(), tmp_path / name, model="tiny", steps=3, accumulate=accumulate, batches=batches).run()
    assert_same_losses(tmp_path / "whole", tmp_path / "split")


def test_default_backbone_and_length_follow_from_the_rows(tmp_path):
    def resolve(data, **options):
        trainer = cot.Trainer(data, tmp_path, model="tiny", batches={"batch_size": 1}, **options)
        return trainer.options.backbone, trainer.steps

    require_module("mlx_lm")
    assert resolve(open_rows()) == ("duration", 1000)
    assert resolve(open_rows(ROWS * 5)) == ("duration", 120 * 16)
    assert resolve(open_rows(cfg_dropout=0.1)) == resolve(open_rows(aligned=False)) == ("transformer", 1000)
    assert resolve(open_rows(cot.SAMPLE))[0] == "transformer"  # it has no start_frame


def test_default_learning_rate_falls_with_the_run_length(tmp_path):
    rates = [
        cot.Trainer(open_rows(), tmp_path, model="tiny", steps=steps).options.learning_rate
        for steps in (600, 3000, 20_000)
    ]
    assert rates[0] > rates[1] == 0.64 / 64 > rates[2]


def test_guidance_extrapolates_from_the_frames_without_text(generator):
    """At a scale of 0, only the prediction without the text remains."""
    plan = make_timed_row("ab c", None)["plan"]

    def generate_codes(guidance):
        speeches = generator(["ab c", "ba c"], plan=plan, pace="slow", guidance=guidance, temperature=0)
        return [speech.codes.tolist() for speech in speeches]

    first, second = (np.array(codes)[:, 0].tolist() for codes in generate_codes(0))
    assert first == second
    for guidance in (1, 3):
        assert [np.array(codes)[1:5, 0].tolist() for codes in generate_codes(guidance)] == [[1, 1, 2, 2], [2, 2, 1, 1]]


def test_one_codebook_needs_no_acoustic_decoder(tmp_path):
    model = cot.Trainer(open_rows(levels=1), tmp_path, model="tiny", steps=1).run()
    assert cot.Generator(model)("ab c").codes.shape[1] == 1


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1))
def test_predicted_latent_is_quantized_in_the_metric_of_the_codec(seed):
    rng = np.random.default_rng(seed)
    vectors = rng.normal(size=(3, 8, 4)) * [[[1]], [[1]], [[0.3]]] * [3, 1, 0.3, 0.1]
    vectors -= vectors.mean(axis=1, keepdims=True)
    codebooks, regressor = Codebooks([8] * 3, rank=5, is_tied=True), AcousticRegressor(5, 5)
    codebooks.load_codec_vectors(list(vectors))
    regressor.output.update({"weight": mx.eye(5), "bias": mx.zeros(5)})
    first, second = rng.integers(8, size=2).tolist()
    latent = codebooks.embed_level(1, mx.array([[first]])) + codebooks.embed_level(2, mx.array([[second]]))

    residual = vectors[1, first] + vectors[2, second]
    for level, code in enumerate(regressor.predict_codes(codebooks, latent), 1):
        distances = np.linalg.norm(vectors[level] - residual, axis=1)
        assert distances[code.item()] == pytest.approx(distances.min(), abs=1e-3)
        residual = residual - vectors[level, code.item()]


@pytest.mark.parametrize(
    ("option", "text", "expected"),
    [
        (None, "Please enter your number.", "en-us"),
        (None, "Was ist in der Tasche? Het is in de tas.", None),
        (None, "...", None),
        ("none", "Please enter your number.", None),
        ("de", "Please enter your number.", "de"),
    ],
)
def test_english_text_defaults_to_phonemes(option, text, expected):
    require_module("phonemizer")
    assert resolve_phoneme_language(option, detect_language([text])) == expected


def test_rows_without_word_times_are_reported(tmp_path):
    untimed_row = ROWS[0] | {"plan": None}
    with pytest.warns(cot.DataWarning, match="1 of 25 rows"):
        cot.Trainer(open_rows([*ROWS, untimed_row]), tmp_path, model="tiny", steps=1)
    with pytest.raises(ValueError, match="1 of 1 rows"):
        cot.Trainer(open_rows([untimed_row]), tmp_path, model="tiny", backbone="duration")


def test_codebook_vectors_are_stored_and_stay_frozen(tmp_path, monkeypatch):
    class VectorCodec(SoundCodec):
        def decode(self, codes):
            raise AssertionError("training decodes no audio")

        def load_codebook_vectors(self, levels):
            vectors = np.random.default_rng(0).normal(size=(levels, 8, 6))
            vectors[:, 7] = vectors[:, 6]
            return list(vectors)

    monkeypatch.setattr(duration, "_MIN_TIED_SECONDS", 0)
    trainer = cot.Trainer(open_rows(codec=VectorCodec("vectors", (8, 8), 12.5)), tmp_path, model="tiny", steps=2)
    expected = np.array(trainer.model.codebooks.levels[1].weight)
    trainer.run()
    actual = np.array(cot.load_model(tmp_path).codebooks.levels[1].weight)
    assert (actual == expected).all()
    assert (actual[7] == actual[6]).all()
    assert not np.allclose(actual[7], actual[5])


def test_mimi_codebook_vectors_equal_those_of_its_quantizer():
    require_module("mlx_audio")
    from mlx_cot.codecs.mimi import load_stock_model

    weights = require_download("kyutai/mimi", "model.safetensors") / "model.safetensors"
    quantizer, vectors = load_stock_model(weights).quantizer, sound_codec("mimi").load_codebook_vectors(3)
    layers = [quantizer.rvq_first.vq.layers[0], *quantizer.rvq_rest.vq.layers[:2]]
    for layer, actual in zip(layers, vectors, strict=True):
        np.testing.assert_allclose(actual, layer.codebook.decode(mx.arange(2048)), rtol=1e-5)


def test_phonemes_carry_stress_and_keep_words_apart():
    require_module("phonemizer")
    sequence = split_symbols("of the cat?", phonemes="en-us")
    assert ["".join(map(chr, sequence.symbols[start:stop])) for start, stop in sequence.spans[2:]] == ["ðə", "kæt"]
    assert sequence.stresses[-4:].tolist() == [0, 1, 0, 0]
    with pytest.raises(ValueError, match="phonemes='klingon-x'"):
        split_symbols("cat", phonemes="klingon-x")
