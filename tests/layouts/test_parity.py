"""Every field equals the running PyTorch original's, apart from the documented differences."""

import importlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows import make_row, make_word, open_flat, open_frames, speech_row_strategy, write_jsonl
from support import require_module, require_shared

import mlx_cot as cot

weights = st.sampled_from([0.0, 0.1, 0.3, 1.0, 2.5])
PLAN_MODES = ["plan", "tags+plan", "full"]


@pytest.fixture(scope="module")
def original(pythia):
    require_module("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(require_shared("reference"))
        names = {name: importlib.import_module(name) for name in ("tokenizer", "dataset", "delay_dataset")}
    tokenizer, registry = names["tokenizer"].load()
    parts = {"flat": names["dataset"], "frames": names["delay_dataset"], "tokenizer": tokenizer, "registry": registry}
    return type("Original", (), {**parts, "vocab": cot.Vocab(pythia)})


@st.composite
def frame_options(draw):
    mode = draw(st.sampled_from(["prose", "tags", "none", *PLAN_MODES, *PLAN_MODES]))
    return {
        "cot_mode": mode,
        "stage": draw(st.sampled_from([2, "auto"] + [1] * (mode not in PLAN_MODES))),
        "aligned": draw(st.booleans()),
        "max_frames": draw(st.sampled_from([0, 0, 9])),
        "max_reasoning_tokens": draw(st.sampled_from([512, 3, 0])),
        "max_seq_len": draw(st.sampled_from([2048, 2048, 70, 45])),
        "reasoning_weight": draw(weights),
        "tag_weight": draw(st.none() | weights),
        "plan_weight": draw(weights),
        "audio_continue_weight": draw(weights),
        "plan_schedule_mode": draw(st.sampled_from(["stretch", "pack"])),
        "plan_lookahead": draw(st.sampled_from([0, 1])),
        "plan_frame_rate": draw(st.sampled_from([12.5, 21.53])),
        "default_speaker_id": draw(st.sampled_from([None, 0, 7])),
    }


flat_options = st.fixed_dictionaries(
    {"stage": st.sampled_from([1, 2, "auto"]), "cot_mode": st.sampled_from(["prose", "tags", "none"])}
)
flat_weights = st.fixed_dictionaries(
    dict.fromkeys(("lambda_r", "lambda_s", "semantic_weight", "eos_weight"), weights)
    | {"level_cycle": st.integers(0, 4)}
)


def assert_same(dataset, upstream_dataset, items):
    expected = {key: value.numpy() for key, value in upstream_dataset.items() if value is not None}
    expected["loss_weights"] = np.where(expected["labels"] == -100, 0, expected["loss_weights"])
    speakers = [-1 if item["speaker_id"] is None else item["speaker_id"] for item in items]
    if "speaker_ids" in dataset or max(speakers) >= 0:
        expected["speaker_ids"] = np.array(speakers)
    for key, value in expected.items():
        np.testing.assert_array_equal(np.asarray(dataset[key]), value, err_msg=key)
    # The original leaves out a key that no row of the batch has. We keep it, as padding.
    for key in dataset.keys() - expected.keys() - {"row_ids", "plan_bins", "word_indices"}:
        padding = {"plan_schedule": -1, "plan_slots": -1, "residual_codes": -100}.get(key, 0)
        assert (np.asarray(dataset[key]) == padding).all(), key


def assert_bins_match_slots(batch, vocab):
    ids, slots, bins = (np.asarray(batch[key]) for key in ("input_ids", "plan_slots", "plan_bins"))
    assert ((slots < 0) == (bins < 0)).all()
    for column, table in enumerate((vocab.pitch_ids, vocab.duration_ids, vocab.energy_ids)):
        rows, words = np.nonzero(slots[..., column] >= 0)
        assert (ids[rows, slots[rows, words, column]] == table[bins[rows, words, column]]).all()


def compare_frames(original, path, levels, options, dropout=0.0):
    original.frames.NUM_LEVELS = levels
    options = {**options, "cfg_dropout": dropout}
    upstream_dataset = original.frames.DelayMimiDataset(str(path), original.tokenizer, original.registry, **options)
    dataset = open_frames(
        path, tokenizer=original.vocab, inherited=options
    )  # so that a mode in which no row thinks opens
    limit = options["max_frames"] or 10**9
    lines = [number for number, line in enumerate(path.open(), 1) if len(json.loads(line)["speech_tokens"]) <= limit]
    kept = [lines.index(dataset.source_of(index)["line"]) for index in range(len(dataset))]
    unlimited_dataset = upstream_dataset
    if options.get("max_seq_len", 2048) < 2048:
        unlimited_options = options | {"max_seq_len": 2048}
        unlimited_dataset = original.frames.DelayMimiDataset(
            str(path), original.tokenizer, original.registry, **unlimited_options
        )

    def is_untruncated(item, index):
        """The original shortens an overlong row by cutting its audio or by removing plan words."""
        span = len(upstream_dataset.data[index]["speech_tokens"]) + (0 if options["aligned"] else levels - 1)
        has_whole_plan = unlimited_dataset is upstream_dataset or np.array_equal(
            item["plan_durations"], unlimited_dataset[index]["plan_durations"]
        )
        return item["audio_end"] - item["audio_start"] == span and has_whole_plan

    for index in set(range(len(upstream_dataset))) - set(kept) if not dropout else ():
        assert not is_untruncated(upstream_dataset[index], index), "we dropped a row that the original fits"

    # The original may cut a row for the sake of plan words that it then leaves out; we keep such a row whole.
    pairs = [
        (actual, item) for actual, index in enumerate(kept) if is_untruncated(item := upstream_dataset[index], index)
    ]
    assert pairs
    dataset = dataset.select([actual for actual, _ in pairs])
    batches = cot.iterate_batches(dataset, batch_size=16, max_shapes=None, shuffle=False)
    for batch in batches:
        items = [pairs[index][1] for index in batch["row_ids"].tolist()]
        assert_same(batch, original.frames.DelayCollator(original.registry.pad_id)(items), items)
        if "plan_bins" in batch:
            assert_bins_match_slots(batch, dataset.vocab)


def compare_flat(original, path, options, collator_options, dropout=0.0):
    upstream_dataset = original.flat.MambaCoTTTSDataset(
        str(path), original.tokenizer, original.registry, cfg_dropout=dropout, **options
    )
    collate = original.flat.MambaCoTDataCollator(
        original.registry.pad_id, original.registry, options["stage"], **collator_options
    )
    dataset = open_flat(path, tokenizer=original.vocab, cfg_dropout=dropout, inherited=options, **collator_options)
    assert len(dataset) == len(upstream_dataset)
    for batch in cot.iterate_batches(dataset, batch_size=16, max_shapes=None, shuffle=False):
        items = [upstream_dataset[index] for index in batch["row_ids"].tolist()]
        named = [item | {"speaker_id": item["speaker_id"] or 0} for item in items]  # the original crashes on None
        assert_same(batch, collate(named) | {"speaker_ids": None}, items)


@settings(max_examples=120)
@given(rows=st.lists(speech_row_strategy(), min_size=1, max_size=5), options=frame_options(), dropout=st.booleans())
def test_frames_on_generated_rows(original, tmp_path_factory, rows, options, dropout):
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", [*rows, make_row(plan=[make_word()])])
    compare_frames(original, path, 3, options, float(dropout and options["max_seq_len"] == 2048))


@settings(max_examples=80)
@given(
    st.lists(speech_row_strategy(), min_size=1, max_size=5), flat_options, flat_weights, st.booleans(), st.booleans()
)
def test_flat_on_generated_rows(original, tmp_path_factory, rows, options, collator_options, dropout, has_minimal_row):
    path = write_jsonl(tmp_path_factory.mktemp("rows") / "a.jsonl", rows + [make_row(levels=1)] * has_minimal_row)
    compare_flat(original, path, options, collator_options, float(dropout))


@settings(max_examples=20)
@given(options=frame_options())
def test_frames_on_real_speech(original, options):
    compare_frames(original, require_shared("data/allison.jsonl"), 10, options)


@pytest.mark.parametrize("mode", ["prose", "tags", "none", *PLAN_MODES])
@pytest.mark.parametrize("aligned", [True, False])
def test_every_mode_on_real_speech(original, mode, aligned):
    recipe = {"stage": "auto", "tag_weight": 1.0, "audio_continue_weight": 0.1, "max_frames": 0}
    compare_frames(original, require_shared("data/allison.jsonl"), 10, {"cot_mode": mode, "aligned": aligned, **recipe})


@settings(max_examples=8)
@given(options=flat_options, collator_options=flat_weights)
def test_flat_on_real_speech(original, options, collator_options):
    compare_flat(original, require_shared("data/allison.jsonl"), options, collator_options)


@settings(max_examples=500)
@given(st.lists(st.integers(0, 12), max_size=12), st.integers(-1, 40), st.sampled_from(["stretch", "pack"]))
def test_schedule(original, durations, count, mode):
    try:
        expected = original.frames.build_plan_schedule(durations, count, mode)
    except ValueError:
        with pytest.raises(ValueError, match="durations"):
            cot.build_plan_schedule(durations, count, mode)
    else:
        assert cot.build_plan_schedule(durations, count, mode) == expected


def test_ids(original):
    tokens = list(original.vocab.token_ids)
    assert original.tokenizer.convert_tokens_to_ids(tokens) == list(original.vocab.token_ids.values())
    assert len(original.vocab) == len(original.tokenizer)
    assert cot.Vocab(original.tokenizer) == original.vocab
