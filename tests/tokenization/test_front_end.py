import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import require_module

import mlx_cot as cot
from mlx_cot.generation.edits import parse_prosody_edits
from mlx_cot.tokenization import front_end
from mlx_cot.tokenization.front_end import TextFrontEnd
from mlx_cot.tokenization.lexicon import load_lexicon
from mlx_cot.tokenization.sentences import split_sentences, split_text
from mlx_cot.tokenization.spelling import find_other_readings
from mlx_cot.tokenization.words import list_plan_words

ENGLISH = TextFrontEnd(language="en")
PIECES = ["Dr.", "Lee", "is", "23", "$5.50", "-6", "1984.", "a.m.", "e.g.,", "“So”", "it’s", "—", "--", "…", "&", "×"]
PIECES += ["[laugh 2]", "(sighs)", "*so much*", "well-known", "Henry", "VIII", "J.", "No.", "June", "4,", "café", "\n"]
TEXTS = st.builds(str.join, st.sampled_from([" ", " ", ""]), st.lists(st.sampled_from(PIECES), min_size=1, max_size=8))


@pytest.fixture(autouse=True)
def number_libraries():
    require_module("num2words")
    require_module("wetext")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("23 calling added", "twenty three calling added"),
        (
            "It cost $5.50, or $9 million, in 1984.",
            "It cost five dollars and fifty cents, or nine million dollars, in nineteen eighty four.",
        ),
        ("£1, €0.01, 20€ and $1.5bn", "one pound, one cent, twenty euros and one point five billion dollars"),
        ("On June 4, 2021 or 4 June", "On June fourth, twenty twenty one or the fourth of June"),
        ("2020-01-05", "the fifth of january twenty twenty"),
        ("at 9:05 a.m. or 7pm, by 9:00", "at nine oh five A M or seven P M, by nine o'clock"),
        ("It was 5 p.m. The end.", "It was five P M. The end."),
        ("the 3rd, the 1990s, 1914–1918", "the third, the nineteen nineties, nineteen fourteen to nineteen eighteen"),
        (
            "-6, .5, 1.50, 50% & 20°C",
            "minus six, point five, one point five zero, fifty percent and twenty degrees Celsius",
        ),
        ("1 km, 5 km, 1/2 cup, 2 × 3", "one kilometer, five kilometers, one half cup, two times three"),
        ("Call 555-0123, not 007", "Call five five five zero one two three, not zero zero seven"),
        ("Prof. J. Lee of St. Paul on Baker St.", "Professor J Lee of Saint Paul on Baker Street."),
        ("Chapter IV. Henry VIII and I", "Chapter four. Henry the eighth and I"),
        ("He said no. 5 men left, e.g. No. 7", "He said no. five men left, for example number seven"),
        ("“It’s\u00a0ﬁne”\u200b -- so\u00adon…\r\n", '"It\'s fine" — soon...'),
        ("[S1] 2 [beep 2]", "[S1] two [beep 2]"),
    ],
)
def test_english_is_verbalized(text, expected):
    assert ENGLISH.convert_text(text).text == expected


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [("de", "3,5 und 1.000", "drei Komma fünf und eintausend"), ("zh", "有36个", "有三十六个"), ("und", "’3", "'3")],
)
def test_other_languages_are_verbalized(language, text, expected):
    assert TextFrontEnd(language=language).convert_text(text).text == expected


@given(TEXTS, st.booleans())
def test_spoken_words_follow_the_written_words_in_order(text, splits_compounds):
    spoken = TextFrontEnd(language="en", splits_compounds=splits_compounds).convert_text("Oh " + text)
    assert spoken.words == list_plan_words(spoken.text, splits_compounds)
    assert spoken.origins == sorted(spoken.origins)
    assert not any(character.isdigit() for word in spoken.words for character in word)
    groups = spoken.group_words()
    assert [index for indices, _ in groups for index in indices] == list(range(len(spoken.written_words)))
    assert [word for _, words in groups for word in words] == spoken.words


@given(TEXTS)
def test_fast_path_gives_the_same_text(text):
    expected = ENGLISH.convert_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(front_end, "is_plain_text", lambda text: False)
        assert ENGLISH.convert_text(text) == expected


def test_unknown_characters_are_substituted_or_named():
    restricted = TextFrontEnd(language="en", is_known=set(string.ascii_lowercase + ".,").__contains__)
    spoken = restricted.convert_text("“Café”—[laugh] it’s well-known! (Yes); [pause 2s] 3?")
    assert spoken.text == "cafe, its well known. yes, [pause 2s] three."
    assert spoken.origins == [0, 1, 2, 2, 3, 4]
    with pytest.raises(ValueError, match=r"'ж' \(U\+0436\), '☃'"):
        restricted.convert_text("a ж ☃")


@given(TEXTS)
def test_restricted_text_has_only_known_characters_and_the_same_letters(text):
    alphabet = set(string.ascii_lowercase + " .")
    restricted = TextFrontEnd(language="en", is_known=alphabet.__contains__).convert_text(text)
    assert set(restricted.text) <= alphabet
    expected = "".join(ENGLISH.convert_text(text).words).lower().replace("é", "e")
    assert list(filter(str.isalpha, restricted.text)) == list(filter(str.isalpha, expected))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lexicon_replaces_whole_words_before_normalization(tmp_path, newline):
    lines = [
        "# names",
        "Siobhan = shiv awn",
        "",
        "new york\tnoo york",
        "US=U S",
        "C++ = see plus plus",
        "O'Neil = oh neel",
    ]
    (tmp_path / "names").write_text("\n".join(lines), "utf-8-sig", newline=newline)
    spoken = ENGLISH.convert_text("Siobhan’s US bus, us, New\nYork, C++, O’Neil", load_lexicon(tmp_path / "names"))
    assert spoken.text == "shiv awn's U S bus, us, noo york, see plus plus, oh neel"
    assert spoken.origins == [0, 0, 1, 1, 2, 3, 4, 4, 6, 6, 6, 7, 7]


@pytest.mark.parametrize(("content", "message"), [("a = b\nc d", "line 2: 'c d' is not"), ("a = b\na = c", "already")])
def test_invalid_lexicon_is_reported(tmp_path, content, message):
    (tmp_path / "names").write_text(content)
    with pytest.raises(cot.DataError, match=message):
        load_lexicon(tmp_path / "names")


@pytest.mark.parametrize(
    ("text", "key", "expected"),
    [
        ("I have 23 cats", "23", [2, 3]),
        ("I have 23 cats", "4", [4]),
        ("I have 23 cats", "cats", [4]),
        ("I have 23 cats", "three", [3]),
        ("3 2 1 go", 1, [0]),
        ("3 2 1 go", "#1", [0]),
        ("3 2 1 go", "2", [1]),
        ("3 2 1 go", "1", "'#1' (3) or '#3' (1)"),
        ("room 2 and 2", "2", "'#2' (2) or '#4' (2)"),
        ("Dr. Lee’s dog", "lee's", [1]),
        ("3 go", "#3", "no word 3"),
    ],
)
def test_change_edits_the_word_that_was_meant(text, key, expected):
    spoken = ENGLISH.convert_text(text)
    if isinstance(expected, list):
        assert list(parse_prosody_edits({key: "higher"}, spoken)) == expected
    else:
        with pytest.raises(ValueError, match="change") as error:
            parse_prosody_edits({key: "higher"}, spoken)
        assert expected in str(error.value)


def test_sentences_do_not_end_at_abbreviations_or_line_breaks():
    sentences = ["Prof. Lee came at 9 a.m. today, e.g. for\ntea.", "यह एक है।", "هل أنت؟", "نعم۔", "So [well. no] then."]
    assert [sentence.strip() for sentence in split_sentences(" ".join(sentences))] == sentences
    assert split_text("“Go now. Run home.”", len, 12) == ["“Go now.", "Run home.”"]


@given(TEXTS, st.integers(4, 30), st.booleans())
def test_chunks_have_the_words_of_their_text(text, limit, splits_compounds):
    chunks = split_text(f"Oh {text} [well, then. no] then", len, limit)
    actual = [word for chunk in chunks for word in list_plan_words(chunk, splits_compounds)]
    assert actual == list_plan_words(f"Oh {text} [well, then. no] then", splits_compounds)


def test_dataset_normalizes_prompts_and_divides_plan_entries():
    def make_word(word, frames, start):
        return {
            "word": word,
            "pitch_bin": start,
            "dur_bin": 1,
            "energy_bin": 2,
            "dur_frames": frames,
            "start_frame": start,
        }

    plan = [make_word("Dr", 3, 1), make_word("23", 9, 4), make_word("101", 2, 14) | {"spoken": "one oh"}]
    rows = [{"prompt": "Dr. Xu 23 101.", "speech_tokens": [0] * 20}]
    rows.append({"prompt": "Dr 23 101.", "plan": plan, "speech_tokens": [0] * 20})
    written, spoken = (
        cot.FrameDataset(json.loads(json.dumps(rows)), tokenizer="bytes", text_language=language)
        for language in (None, "en")
    )
    assert written.decode(written[1]).prompt == "Dr 23 101."
    assert spoken.decode(spoken[0]).prompt == "Doctor Xu twenty three one hundred and one."
    decoded = spoken.decode(spoken[1])
    assert (decoded.prompt, decoded.durations) == ("Dr twenty three one oh.", [3, 5, 4, 1, 1])
    assert [word.pitch_bin for word in decoded.plan] == [1, 4, 4, 14, 14]
    assert spoken.get_word_starts(1) == [1, 4, 9, 14, 15]
    assert spoken[1]["word_indices"].max() == 4
    assert spoken.get_metadata("key").tolist() == written.get_metadata("key").tolist()  # so splits are the same


def test_dialogue_dataset_normalizes_every_turn():
    turns = [{"role": role, "text": "2’s", "audio_codes": [[0] * 16] * 9} for role in ("user", "assistant")]
    data = cot.DialogueDataset([{"conversations": turns}], tokenizer="bytes", text_language="en")
    assert [turn.text for turn in data.decode(data[0]).turns] == ["two's"] * 2


def test_prepare_records_only_readings_that_differ_from_the_default():
    words = ["Dial", "101", "in", "1984", "OK"]
    spellings = ["DIAL", "ONE OH ONE", "IN", "NINETEEN EIGHTY FOUR", "OKAY"]
    assert find_other_readings(" ".join(words), words, spellings, "en") == (None, "one oh one", None, None, None)
