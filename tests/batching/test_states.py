"""States that release 0.1 saved, its vocabulary and corpus, and states of a corpus that has grown."""

import json
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from rows import make_corpus, open_frames
from support import ROOT

import mlx_cot as cot
from mlx_cot.cli.flags import open_dataset
from mlx_cot.runtime.hashing import compute_digest

RELEASE = ROOT / "tests" / "data" / "release_0_1"
EXPECTED = json.loads((RELEASE / "expected.json").read_text())
FIXES = {"tags": "tags now think", "two_voices": "numbered apart", "twice": "each recording"}
ROWS = make_corpus(40, longest=9)


def load_released_run(name, files=None, **more):
    """Return the dataset of a stored run, rebuilt by the same calls, and its iterator state."""
    directory = RELEASE / "runs" / name / "checkpoint-000002"
    saved = json.loads((directory / "state.json").read_text())
    flags = saved["notes"]
    options = {
        key: flags[key] for key in {"cot_mode", "max_seq_len"} - {*more.get("inherited", ())} if key in flags
    } | more
    paths = [RELEASE / "rows" / file for file in files or EXPECTED["runs"][name]["files"]]
    data = open_dataset(paths, flags.get("layout"), tokenizer=cot.Vocab.load(directory / "vocab"), **options)
    if "validation_fraction" in flags:
        data = data.split(flags["validation_fraction"])[0]
    return data, saved["iterator"]


def resume(data, state, **load_options):
    """Return the first batch after loading the state, and the warnings raised."""
    batches = cot.iterate_batches(data, **state["options"])
    assert batches.differences(state, **load_options) == []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches.load_state_dict(state, **load_options)
    return batches.state_dict()["batch"], " ".join(str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_released_run_resumes_exactly_or_names_the_fix(name):
    batch, warning_messages = resume(*load_released_run(name))
    if name in FIXES:
        assert batch == 0
        assert [fix for fix in FIXES.values() if fix in warning_messages] == [FIXES[name]]
    else:
        assert (batch, warning_messages) == (2, "")


def test_references_rule_resumes_exactly():
    assert resume(*load_released_run("tags", stage="auto", inherited={"cot_mode": "tags"})) == (2, "")


def test_excluding_validation_rows_restarts_epoch():
    data, state = load_released_run("delay")
    batch, warning_messages = resume(data.without_recordings_of(open_frames(RELEASE / "rows" / "held.jsonl")), state)
    assert batch == 0
    assert "validation data" in warning_messages


@pytest.mark.parametrize(
    ("name", "files"),
    [("tags", ["bob.jsonl"]), ("two_voices", ["bob.jsonl", "alice.jsonl"]), ("twice", ["plain.jsonl", "held.jsonl"])],
)
def test_released_state_of_other_data_is_rejected(name, files):
    data, state = load_released_run(name, files)
    with pytest.raises(ValueError, match="rows differ"):
        cot.iterate_batches(data, **state["options"]).load_state_dict(state)
    assert resume(data, state, allow_new_rows=True)[0] == 0


def test_released_vocabulary_and_corpus_open():
    vocab = cot.Vocab.load(RELEASE / "vocab")
    actual = {"fingerprint": vocab.fingerprint, "size": len(vocab), "bos_id": vocab.bos_id}
    assert actual | {"ids": vocab.encode("Hi <EOS> é")} == EXPECTED["vocab"]
    data = open_frames(RELEASE / "prepared" / "rows.jsonl")
    batch = data.collate(range(3))
    assert {key: compute_digest(np.asarray(batch[key])) for key in batch.keys() - {"word_indices"}} == EXPECTED[
        "prepared"
    ]
    assert set(data.speaker_names.values()) == {"ann", "bo"}


@pytest.mark.parametrize("mixed", [False, True])
def test_new_rows_restart_the_epoch_only_if_allowed(mixed):
    def open_dataset(rows, **options):
        data = open_frames(rows, **options)
        return cot.mix([data, open_frames(ROWS[:5])], speakers="offset") if mixed else data

    batches = cot.iterate_batches(open_dataset(ROWS[:30]), 4)
    next(batches)
    state = batches.state_dict()
    assert resume(open_dataset(ROWS[:30]), state, allow_new_rows=True) == (1, "")
    grown = [*ROWS, ROWS[0] | {"speaker_id": 99}]
    assert any(
        "rows was 30 and is 41" in line for line in cot.iterate_batches(open_dataset(grown), 4).differences(state)
    )
    batch, warning_messages = resume(open_dataset(grown), state, allow_new_rows=True)
    assert batch == 0
    assert "rows was 30 and is 41" in warning_messages
    (difference,) = cot.iterate_batches(open_dataset(grown, plan_weight=2), 4).differences(state, allow_new_rows=True)
    assert "plan_weight" in difference


def test_renumbered_speakers_invalidate_state():
    data = open_frames([source_row | {"speaker": "ada", "speaker_id": 0} for source_row in ROWS])
    state = cot.iterate_batches(data).state_dict()
    assert cot.iterate_batches(data.with_speakers({4: "ada"})).differences(state) == ["the rows' speakers differ"]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_threads_that_share_an_iterator_share_its_rows(prefetch):
    batches = cot.iterate_batches(open_frames(ROWS), 2, epochs=20, prefetch=prefetch)

    def consume_batches(_):
        return [index for batch in iter(lambda: next(batches, None), None) for index in batch["row_ids"].tolist()]

    with ThreadPoolExecutor(4) as pool:
        rows = np.concatenate(list(pool.map(consume_batches, range(4)))).astype(int)
    assert np.bincount(rows).tolist() == [20] * 40
