"""Plans whose words differ from the prompt."""

import gzip
import json
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import collate_all, make_row, make_word, open_frames, write_jsonl
from support import require_module, require_shared

import mlx_cot as cot
from mlx_cot.cli import check
from mlx_cot.corpus.plan_matching import MISMATCH_KIND, find_plan_mismatch
from mlx_cot.tokenization.spelling import split_words
from mlx_cot.tokenization.words import (
    ANY_BRACKETED_TEXT,
    NO_TAG,
    NON_SPEECH_TAG,
    find_words,
    list_plan_words,
    normalize_unicode,
)

FRAGMENTS = [
    *["Hello", "world", "re-enter", "A.M.", "don't", "1984", "$5.50", "21st", "100%", "&", "#1", "R&D", "½", "Acme™"],
    *["naïve", "İß", "ﬁn", "你好", "がん", "한국어", "नमस्ते", "ไทย", "❤️"],
    *["[laughs]", "<noise>", "(coughs)", "(and more)", "{cough}", "{{x}}", "*sighs*", "**so**", "【笑】", "（笑）"],
    *"[]<>(){}*'’\"-—….,/",
    *[" "] * 25,
]


def make_labeled_row(prompt, labels, **fields):
    return make_row(frames=8, prompt=prompt, plan=[make_word(word=label) for label in labels.split()], **fields)


ROWS = [
    make_labeled_row("Good night.", "Good night"),
    make_labeled_row("Good night, all.", "Good knight all"),
    make_row(prompt="No plan"),
]


@pytest.mark.parametrize(
    ("prompt", "labels"),
    [
        ("“Café’s OPEN!”", "cafe's open"),
        ("Re-enter at 9 A.M.", "Re enter at 9 A M"),
        ("Pay $1,250 by the 21st.", "pay one thousand two hundred and fifty dollars by the twenty first"),
        ("Tom & Jerry", "Tom and Jerry"),
        ("Yes [laughs] indeed", "Yes <sil> indeed"),
        ("Ask Zbigniew now", "ask <unk> now"),
        ("你好，世界。", "你好 世界"),
    ],
)
def test_other_aligners_conventions_match(prompt, labels):
    assert find_plan_mismatch(prompt, labels.split(), "plan") is None


@pytest.mark.parametrize(
    ("prompt", "labels", "value"),
    [
        ("Their house", "There house", "There"),
        ("The big house", "The house", "house"),
        ("The house", "The big house", "big"),
        ("The house stands", "The house", "house"),
        ("The house", "The house stands", "stands"),
        ("house The", "The house", "The"),
        ("In 1985", "In 1984", "1984"),
        ("Press 1", "Press 1 now", "now"),
        ("In nineteen ten", "In 1910", "1910"),
        ("every day", "everyday", "everyday"),
        ("well known", "well-known", "well-known"),
        ("Go (now) home", "Go later home", "later"),
        ("你好世间", "你 好 世 界", "界"),
        ("", "Hi", "Hi"),
    ],
)
def test_edited_prompt_is_detected(prompt, labels, value):
    error = find_plan_mismatch(prompt, labels.split(), "plan")
    assert (error.kind, error.field, error.value) == (MISMATCH_KIND, "plan", value)


@pytest.mark.parametrize("labels", [[None, None], ["Hi", None], ["", ""], [1, {}]])
def test_incomplete_labels_are_not_compared(labels):
    assert find_plan_mismatch("Other text", labels, "plan") is None


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=20).map("".join), st.sampled_from(["NFC", "NFD"]))
def test_every_tokenization_of_prepare_matches(text, form):
    tokenizations = [
        [word.text for word in find_words(normalize_unicode(text), tags)]
        for tags in (NON_SPEECH_TAG, ANY_BRACKETED_TEXT, NO_TAG)
    ]
    for labels in [*tokenizations, split_words(text, "de"), list_plan_words(text, splits_compounds=True)]:
        assert find_plan_mismatch(unicodedata.normalize(form, text), labels, "plan") is None


@pytest.mark.parametrize("name", ["sample", "allison.jsonl", "sentences/val.jsonl.gz", "sentences/test.jsonl.gz"])
def test_real_corpora_have_no_mismatch(name):
    path = cot.SAMPLE if name == "sample" else require_shared(f"data/{name}")
    with (gzip.open if name.endswith(".gz") else open)(path, "rb") as file:
        data = open_frames([json.loads(line) for line in file], codec="mimi")
    assert data.report["plans"]["usable"]
    assert list(data.find_plan_mismatches()) == []


def test_batches_do_not_depend_on_labels():
    unlabelled = [item | {"plan": [make_word() for _ in item.get("plan", [])]} for item in ROWS]
    assert collate_all(open_frames(ROWS)) == collate_all(open_frames(unlabelled))
    assert open_frames(ROWS).describe() == open_frames(unlabelled).describe()


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_check_reports_the_row_only_if_plans_are_used(tmp_path, capsys, suffix):
    path = tmp_path / f"rows{suffix}"
    if suffix == ".parquet":
        require_module("pyarrow.parquet").write_table(require_module("pyarrow").Table.from_pylist(ROWS), path)
    else:
        write_jsonl(path, ROWS)
    arguments = [str(path), "--tokenizer", "bytes", "--json"]
    assert check.main(arguments) == 1
    (error,) = json.loads(capsys.readouterr().out)["errors"][MISMATCH_KIND]
    assert (error["file"], error["line"], error["field"], error["value"]) == (str(path), 2, "plan", "knight")
    assert check.main([*arguments, "--cot-mode", "none"]) == 0


def test_mixtures_and_subsets_exclude_the_right_rows():
    data = cot.mix([open_frames(ROWS).select([2, 1]), open_frames(ROWS)])
    assert [error.line for error in data.find_plan_mismatches()] == [2, 2]
    filtered = data.exclude_mismatched_plans()
    assert [filtered.source_of(index)["line"] for index in range(len(filtered))] == [3, 1, 3]
    assert filtered.exclude_mismatched_plans() is filtered


def test_state_from_before_the_filter_restarts_its_epoch():
    batches = cot.iterate_batches(open_frames(ROWS), 1)
    next(batches)
    state = batches.state_dict()
    resumed = cot.iterate_batches(open_frames(ROWS).exclude_mismatched_plans(), 1)
    assert resumed.differences(state)
    del state["plan_filter"]
    with pytest.warns(UserWarning, match="epoch 0 restarts"):
        resumed.load_state_dict(state)
    assert len(list(resumed)) == 2
