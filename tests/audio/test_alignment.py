import itertools
import string
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import require_module

from mlx_cot.audio.dtw import find_best_starts
from mlx_cot.audio.forced_alignment import align_transcript, compute_forced_alignment
from mlx_cot.tokenization.spelling import list_spellings, spell_word, split_words

LETTERS = string.ascii_uppercase + "'"
ALIGNER = SimpleNamespace(blank=0, separator=1, alphabet={letter: i for i, letter in enumerate(LETTERS, 2)})


def make_log_probs(steps):
    """Return the log probabilities of a confident CTC model, for one symbol per step; _ is the blank."""
    ids = [(ALIGNER.alphabet | {"_": 0, " ": 1})[symbol] for symbol in steps]
    return np.where(np.eye(len(LETTERS) + 2, dtype=bool)[ids], 0.0, -10.0)


def collapse_ctc_path(symbols):
    return [symbol for symbol, _ in itertools.groupby(symbols) if symbol]


@given(st.lists(st.integers(1, 2), min_size=1, max_size=4), st.integers(1, 6), st.integers(0, 999))
def test_viterbi_path_matches_exhaustive_search(ids, steps, seed):
    log_probs = np.log(np.random.default_rng(seed).dirichlet(np.ones(3), steps))
    valid = [path for path in itertools.product(range(3), repeat=steps) if collapse_ctc_path(path) == ids]
    path = compute_forced_alignment(log_probs, np.array(ids), blank=0)
    if not valid:
        assert path is None
    else:
        best = max(valid, key=lambda symbols: log_probs[range(steps), symbols].sum())
        assert tuple(np.where(path < 0, 0, np.array(ids)[path])) == best


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('"Well-known," she said—twice... - ok?', ["Well-known", "she", "said", "twice", "ok"]),
        ("Press # or 1, pay $5 ❤️", ["Press", "#", "or", "1", "pay", "$5"]),
        ("[S1] So <sigh> yes (coughs) (or no) a < b > c", ["So", "yes", "or", "no", "a", "b", "c"]),
        ("你好 ok", ["你", "好", "ok"]),
    ],
)
def test_word_splitting(text, words):
    assert split_words(text, "en") == words


@pytest.mark.parametrize(
    ("word", "hypothesis", "letters"),
    [
        ("don’t", "", "DON'T"),
        ("Café", "", "CAFE"),
        ("Straße", "", "STRASSE"),
        ("Москва", "", None),
        ("21st", "THE TWENTY FIRST", "TWENTY FIRST"),
        ("1984", "IN NINETEEN EIGHTY FOUR", "NINETEEN EIGHTY FOUR"),
        ("1984", "DIAL ONE NINE EIGHT FOUR", "ONE NINE EIGHT FOUR"),
        ("1,200", "ONE THOUSAND TWO HUNDRED", "ONE THOUSAND TWO HUNDRED"),
        ("2.5%", "TWO POINT FIVE PERCENT", "TWO POINT FIVE PERCENT"),
        ("$5", "", "FIVE DOLLARS"),
        ("3D", "", "THREE D"),
        ("Dr", "ON OCEAN DRIVE", "DRIVE"),
    ],
)
def test_text_normalization(word, hypothesis, letters):
    require_module("num2words")
    assert spell_word(word, ALIGNER.alphabet, "en", hypothesis) == letters


def test_normalization_depends_on_alphabet_and_language():
    require_module("num2words")
    assert spell_word("5", set(string.ascii_lowercase + "ü"), "de", "") == "fünf"
    assert spell_word("Да", set("да"), "ru", "") == "да"


@given(st.text() | st.text("0123456789.,$%stnd ½²٣", max_size=40), st.sampled_from(["en", "de", "ru", "ja", "ar"]))
def test_any_text_is_aligned_or_rejected(text, language):
    require_module("num2words")
    alignment = align_transcript(make_log_probs("_" * 20 + "HI" + "_" * 200), text, ALIGNER, language)
    assert bool(alignment.words) != bool(alignment.failure)
    times = np.ravel(alignment.spans)
    assert (np.diff(times) >= 0).all()


def test_normalization_is_selected_per_occurrence():
    require_module("num2words")
    alignment = align_transcript(make_log_probs("A NUMBER THEN PUSH POUND _"), "A number, then push #.", ALIGNER, "en")
    assert alignment.get_rejection_reason(max_mismatch=0.1) is None


@pytest.mark.parametrize(
    ("text", "spoken_text", "words"),
    [
        ("You have $13.60.", "YOU HAVE THIRTEEN DOLLARS AND SIXTY CENTS", 3),
        ("You have $13.60.", "YOU HAVE THIRTEEN SIXTY", 3),
        ("Only £0.50", "ONLY FIFTY PENCE", 2),
        ("$5 million", "FIVE MILLION DOLLARS", 2),
        ("$1.5 billion", "ONE POINT FIVE BILLION DOLLARS", 2),
        ("at 10:00", "AT TEN O'CLOCK", 2),
        ("at 10:00", "AT TEN", 2),
        ("at 3:05pm", "AT THREE O FIVE P M", 2),
        ("the 1990s", "THE NINETEEN NINETIES", 2),
        ("the '80s", "THE EIGHTIES", 2),
        ("50g of 1/2", "FIFTY GRAMS OF ONE HALF", 3),
        ("100 q", "A HUNDRED CUE", 2),
        ("[S1] Well [laugh] yes <sigh>", "WELL HA HA HA YES AH", 2),
        ("Well (coughs) yes", "WELL UH YES", 2),
        ("Well (a door shuts) yes", "WELL YES", 2),
        ("Well (I think) yes", "WELL I THINK YES", 4),
        ("Well [nobody ever told the committee about it] yes", "WELL NOBODY EVER TOLD THE COMMITTEE ABOUT IT YES", 9),
    ],
)
def test_correct_transcripts_are_accepted(text, spoken_text, words):
    require_module("num2words")
    alignment = align_transcript(make_log_probs("_" + "_".join(spoken_text) + "_"), text, ALIGNER, "en")
    assert alignment.get_rejection_reason(max_mismatch=4) is None
    assert len(alignment.words) == words


def test_non_speech_tag_does_not_mask_omitted_sentence():
    spoken_text = "_".join("NOBODY EVER TOLD THE COMMITTEE ABOUT IT YES")
    assert align_transcript(make_log_probs(spoken_text), "[S1] yes", ALIGNER, "en").get_rejection_reason(12)


@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 999))
def test_dtw_finds_optimal_starts(tokens, steps, seed):
    gains = np.random.default_rng(seed).normal(size=(tokens, steps))

    def total(starts):
        return sum(row[a:b].sum() for row, (a, b) in zip(gains, itertools.pairwise([*starts, steps]), strict=True))

    best = max(total([0, *rest]) for rest in itertools.combinations_with_replacement(range(steps + 1), tokens - 1))
    assert total(find_best_starts(gains)) == pytest.approx(best)


def test_a_word_spans_its_first_to_its_last_letter():
    alignment = align_transcript(make_log_probs("__GO_OD BYE __AL_L ___"), "Goodbye, all!", ALIGNER, "en")
    assert alignment.words == ("Goodbye", "all")
    assert alignment.spans == ((0.04, 0.22), (0.28, 0.36))
    assert alignment.get_rejection_reason(max_mismatch=0.1) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("the old dog ran home", "near 'dog'"),
        ("the old cat ran", "near 'ran'"),
        ("cat ran home", "near 'cat'"),
        ("the very old cat ran home", "forced alignment failed"),
        ("jump up", "confidence"),
        ("the old кот ran home", "cannot spell 'кот'"),
        ("word " * 40, "too short"),
        ("?!", "no words"),
    ],
)
def test_mismatched_transcript_is_rejected(text, message):
    log_probs = make_log_probs("_T_H_E ___O_L_D ___C_A_T ___R_A_N ___H_O_M_E _")
    assert align_transcript(log_probs, "The old cat ran home.", ALIGNER, "en").get_rejection_reason(12) is None
    assert message in align_transcript(log_probs, text, ALIGNER, "en").get_rejection_reason(12)


def test_leading_article_requires_number_of_at_least_100():
    require_module("num2words")
    assert list_spellings("1", ALIGNER.alphabet, "en") == ["ONE"]
    assert "A THOUSAND" in list_spellings("1000", ALIGNER.alphabet, "en")
