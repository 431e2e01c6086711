"""Word error counts, bootstrap intervals and plan correlation."""

import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, require_download, require_module

from mlx_cot.evaluation import count_errors
from mlx_cot.evaluation.adherence import compute_covariance_sums, compute_permutation
from mlx_cot.evaluation.groups import RunGroup, compare_groups
from mlx_cot.evaluation.options import EvaluateOptions
from mlx_cot.evaluation.scores import compute_confidence_interval, make_correlation_score, make_ratio_score
from mlx_cot.evaluation.wer import count_character_errors
from mlx_cot.plan import PlanWord


@pytest.mark.parametrize(
    ("text", "hypothesis", "language", "error_count", "word_count"),
    [
        ("I have seven.", "i have 7", "en", 0, 3),
        ("twenty three", "24", "en", 1, 1),
        ("It was 1984.", "it was nineteen eighty-four", "en", 0, 3),
        ("It was 1984.", "it was one thousand nine hundred and eighty four", "en", 0, 3),
        ("I do not like the colour.", "I don’t like the color", "en", 0, 6),
        ("nine million dollars", "$9 million", "en", 0, 1),
        ("On June fourth or 5 May", "on June 4 or 5th May", "en", 0, 6),
        ("It is -6", "it is minus six", "en", 0, 3),
        ("A well-known (old) café [laugh]", "a well known old CAFE\u0301 (upbeat music)", "en", 0, 5),
        ("red green blue", "", "en", 3, 3),
        ("red", "red red red", "en", 2, 1),
        ("...", "hello", "en", 1, 0),
        ("Straße 3", "strasse drei", "de", 0, 2),
        ("三十六个人", "36個人", "zh", 0, 5),
        ("كَتَبَ الأولاد", "كتب الاولاد", "ar", 0, 2),
        ("שָׁלוֹם", "שלום", "he", 0, 1),
        ("Ещё за́мок мой", "еще замок мои", "ru", 1, 3),
        ("İSTANBUL ILIK", "istanbul ılık", "tr", 0, 2),
        ("今天天气很好。", "今天 天汽很好", "zh", 1, 6),
        ("我用 Mac 工作", "我用mac工作", "zh", 0, 5),
        ("กากา", "กา", "th", 2, 4),
        ("हिन्दी भाषा", "हिन्दी भाषी", "hi", 1, 2),
        ("saa 3", "Saa 3.", "sw", 0, 2),
    ],
)
def test_errors_are_counted_after_text_normalization(text, hypothesis, language, error_count, word_count):
    require_module("jiwer"), require_module("num2words")
    require_download(EvaluateOptions.asr, "normalizer.json")
    assert count_errors(text, hypothesis, language) == (error_count, word_count)
    assert count_errors(text, "something else 12", language).words == word_count


def test_character_errors_count_spaces_only_where_they_are_written():
    require_module("jiwer")
    assert count_character_errors("Ab, cd!", "abxd", "de") == (2, 5)
    assert count_character_errors("今天 好", "今天 号", "ja") == (1, 3)


def compare_scores(*sides):
    run = SimpleNamespace(seed=0, audio_hours=None)
    models = ([SimpleNamespace(name="", run=run, scores={"wer": score}) for score in scores] for scores in sides)
    return compare_groups(*(RunGroup("", group) for group in models), "wer")


def test_interval_over_seeds_has_its_nominal_coverage_and_finds_a_real_difference():
    require_module("scipy")
    rng = np.random.default_rng(0)

    def sample_group(mean):
        return [make_ratio_score([(mean + offset, 1)] * 10) for offset in rng.normal(0, 0.01, 3)]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlx_cot.evaluation.scores._BOOTSTRAP_RESAMPLES", 5)
        intervals = [compare_scores(sample_group(0.2), sample_group(0.2))["interval"] for _ in range(400)]
        assert 0.93 < np.mean([low < 0 < high for low, high in intervals]) < 0.99
        assert compare_scores(sample_group(0.3), sample_group(0.2))["interval"][0] > 0.05


def test_wer_is_weighted_by_word_count():
    assert make_ratio_score([(1, 1), (0, 9)]).value == 0.1
    assert make_ratio_score([(0, 0)]).value is None


def test_small_sample_has_no_confidence_interval():
    few = [(index % 2, 1) for index in range(9)]
    assert compute_confidence_interval(make_ratio_score([*few, (0, 0)])) is None
    assert compute_confidence_interval(make_ratio_score([*few, (0, 1)]))
    assert compare_scores([make_ratio_score([*few, (0, 1)])], [make_ratio_score([*few, (0, 0)])])["interval"] is None


def test_interval_matches_normal_approximation():
    low, high = compute_confidence_interval(make_ratio_score([(index % 2, 1) for index in range(400)]))
    assert (low, high) == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.005)


def test_pairing_finds_a_small_difference_among_sentences_that_vary_widely():
    error_counts = np.random.default_rng(0).integers(20, size=30)
    first, second = (make_ratio_score([(count + offset, 20) for count in error_counts]) for offset in (0, 1))
    assert compute_confidence_interval(first)[1] > compute_confidence_interval(second)[0]
    assert compare_scores([second], [first])["interval"] == pytest.approx([0.05, 0.05])


def test_agreement_ignores_register_and_unvoiced_words():
    planned = [PlanWord(1, 1, 1), PlanWord(None, 2, 2), PlanWord(3, 3, 3), PlanWord(5, 4, 4)]
    measured = [PlanWord(11, 4, 2), PlanWord(0, 3, 2), PlanWord(13, 2, 2), PlanWord(15, 1, 2)]
    assert [make_correlation_score([sums]).value for sums in compute_covariance_sums(planned, measured)] == [
        1,
        -1,
        None,
    ]
    assert not compute_covariance_sums(planned, []).any()
    unmeasured_first = compute_covariance_sums(planned, [None, *measured[1:]])
    np.testing.assert_array_equal(unmeasured_first, compute_covariance_sums(planned[1:], measured[1:]))


def test_shuffled_plan_is_uncorrelated():
    plan = [PlanWord(index, index, index) for index in range(3)]
    sums = [
        compute_covariance_sums([plan[index] for index in compute_permutation(3, salt)], plan)[0] for salt in range(500)
    ]
    assert make_correlation_score(sums).value == pytest.approx(0, abs=0.1)


def test_steering_counts_ties_and_unmeasured_words_as_not_moved():
    require_module("parselmouth")
    summarize = runpy.run_path(str(ROOT / "scripts" / "check_steering.py"))["summarize_differences"]
    differences = np.array([(20, 1), (0.1, -1), (0, 0), (-3, np.nan), (np.nan, np.nan)])
    assert summarize(differences) == {"edits": 5, "moved": 2, "unmeasured": 1, "control_moved": 1}


def test_path_options_accept_path_objects(tmp_path):
    options = EvaluateOptions(cache_dir=tmp_path, asr=tmp_path / "whisper")
    assert (options.cache_dir, options.asr) == (str(tmp_path), str(tmp_path / "whisper"))
