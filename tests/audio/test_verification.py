"""Transcript verification on given CTC and ASR hypotheses. test_models.py runs the real models."""

import pytest
from support import require_module

from mlx_cot.audio.forced_alignment import Alignment
from mlx_cot.audio.verification import AlignmentResults, ASRHypothesis, verify_transcript
from mlx_cot.tokenization.words import list_plan_words

BUSY = "All circuits are busy now."
PURPLE = "Purple elephants dance at midnight."


def make_alignment(text, mismatch, bad_word):
    """Return an alignment with `mismatch` at `bad_word` and high confidence, or at every word and low confidence."""
    words = list_plan_words(text)
    mismatches = [mismatch if bad_word in (None, word) else 0 for word in words]
    return Alignment(tuple(words), ((0, 1),) * len(words), tuple(mismatches), 0.9 if bad_word else 0.1)


def classify_transcript(
    text, ctc_text, asr_text, language="en", *, bad_word=None, mismatches=(40, 13), confidence=0.9, **options
):
    for module in ("anyascii", "num2words", "wetext"):
        require_module(module)
    hypothesis = ASRHypothesis(language, 0.99, asr_text, confidence, make_alignment(text, mismatches[1], bad_word))
    result = verify_transcript(
        AlignmentResults(text, make_alignment(text, mismatches[0], bad_word), ctc_text, "en", hypothesis), 12, **options
    )
    return "mismatch" if result.is_other_text else "unconfirmed" if result.rejection_reason else "confirmed"


@pytest.mark.parametrize(
    "case",
    [
        (PURPLE, "ALL CIRCUITS ARE BUSY NOW", BUSY),
        ("Goodbye.", "PRESS TWENTY ONE", "Press 21."),
        (PURPLE, "TANGO", "Tango."),
        ("Friday", "SEVEN", "7"),
        ("La conferencia ha terminado.", "AHENTE DESCONECTADO", "Agente desconectado.", "es"),
        ("Да", "PRAVER TE NOMER E PAPROBUITE", "Проверьте номер и попробуйте", "ru"),
    ],
)
def test_agreeing_ctc_and_asr_hypotheses_establish_mismatch(case):
    assert classify_transcript(*case) == "mismatch"


@pytest.mark.parametrize(
    "case",
    [
        (PURPLE, "A OR SIR KISS BE OF A", "Thanks for watching."),
        (PURPLE, "", ""),
        ("quatre-vingt-huit", "CAT RAVE ON WEET", "Quatre vents, oui, très bien", "fr"),
        ("noveno", "MAYO", "mayor", "es"),
        (BUSY, "ALL SIR KISS A BEE", "All circuits are busy now and will be for quite a while."),
    ],
)
def test_inconclusive_hypotheses_leave_transcript_unconfirmed(case):
    assert classify_transcript(*case) == "unconfirmed"


@pytest.mark.parametrize(
    "case",
    [
        (PURPLE, "PORT BILL ELF ANTS DENSE", PURPLE),
        ("[laughs] Okay. (a door shuts)", "OKAY", "Okay."),
        ("q", "KEW", "Cue."),
        ("Проверьте номер", "PRAVER TE NOMER", "проверьте номер.", "ru"),
        ("Contrasena incorrecta, marque siete", "CONTRA SEN YA", "Contraseña incorrecta. Marque 7.", "es"),
        ("Prego digitare un nuovo interno", "PRAY GO", "Prego digitare un uomo interno", "it"),
        ("这个会议已经结束", "JUG A HWAY", "這個會議已經結束。", "zh"),
    ],
)
def test_matching_asr_hypothesis_confirms_transcript(case):
    assert classify_transcript(*case) == "confirmed"


def test_low_asr_mismatch_confirms_short_transcript():
    assert classify_transcript("eighty", "AD", "A.D.", mismatches=(20, 5)) == "confirmed"
    assert classify_transcript("e", "BU", "più", "it", mismatches=(7, 5)) == "unconfirmed"


@pytest.mark.parametrize(
    ("ctc_text", "asr_text", "expected"),
    [
        ("PLEASE UNTO THE FIRST NUMBER", "Please enter the first number.", "confirmed"),
        ("PLEASE UNTO THE FIRST NUMBER", "Please inter the first number.", "confirmed"),
        ("PLEASE UNTO THE FIRST NUMBER", "Please dial the first number.", "unconfirmed"),
        ("PLEASE DIAL THE FIRST NUMBER", "Please dial the first number.", "unconfirmed"),
    ],
)
def test_asr_error_is_tolerated_and_substitution_is_rejected(ctc_text, asr_text, expected):
    assert classify_transcript("Please enter the first number.", ctc_text, asr_text, bad_word="enter") == expected


def test_asr_transcript_requires_ctc_letters_and_confidence():
    thanks = "Thanks for watching!"
    assert classify_transcript(thanks, "A", thanks, is_transcribed=True) == "mismatch"
    assert (
        classify_transcript(thanks, "TANKS FOR WASHING", thanks, confidence=0.2, is_transcribed=True) == "unconfirmed"
    )
    assert classify_transcript(thanks, "TANKS FOR WASHING", thanks, is_transcribed=True) == "confirmed"
