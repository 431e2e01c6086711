import json
import pickle
from functools import reduce
from itertools import permutations

import numpy as np
import pytest
from rows import (
    collate_all,
    decode_tokens,
    make_conversations,
    make_corpus,
    make_row,
    make_word,
    open_dialogue,
    open_flat,
    open_frames,
)

import mlx_cot as cot
from mlx_cot.plan import BIN_FRAMES

ROWS, CONVERSATIONS = make_corpus(8, longest=9), make_conversations(3)
OPENERS = {
    "frames": lambda: (open_frames(ROWS, codec="mimi", plan_lookahead=0, pad_token_id=3), ROWS),
    "delay": lambda: (open_frames(ROWS, aligned=False, cot_mode="tags", levels=2), ROWS),
    "flat": lambda: (open_flat(ROWS, lambda_r=2), ROWS),
    "dialogue": lambda: (
        open_dialogue(CONVERSATIONS, levels=4, audio_eos_token=1030, tts_system_prompt="Hi"),
        CONVERSATIONS,
    ),
}


@pytest.mark.parametrize("name", OPENERS)
def test_saved_spec_opens_the_same_batches(name, tmp_path):
    data, rows = OPENERS[name]()
    assert (data.spec.layout.name, data.spec.delayed) == (name, name == "delay")
    assert {key: array.dtype for key, array in data[0].items()} == {k: v.dtype for k, v in data.spec.keys.items()}
    fields = json.loads(json.dumps(data.spec.to_json()))
    data.spec.save_vocab(tmp_path)
    loaded = cot.Spec.from_json(fields, cot.Spec.load_vocab(fields, tmp_path))
    assert loaded == data.spec == pickle.loads(pickle.dumps(data)).spec
    assert collate_all(loaded.open(rows)) == collate_all(data)
    described = {part: getattr(loaded, part) for part in ("codec", "codebook_sizes", "speakers", "options")}
    assert cot.Spec.of(name, loaded.vocab, **described, extra_keys={"prosody_vecs"} & set(loaded.keys)) == loaded


def test_spec_without_a_corpus():
    spec = cot.Spec.of(
        "delay", cot.Vocab("bytes"), codec="mimi", codebook_sizes=[2048] * 2, speakers={}, options={"cot_mode": "plan"}
    )
    data = spec.open([make_row(plan=[make_word()])])
    assert (data.spec, spec.plan, data.levels) == (spec, ("stretch", 1), 2)


def test_dialogue_spec_takes_its_format_from_the_vocabulary():
    data = open_dialogue(CONVERSATIONS, delay_tokens_len=20)
    spec = cot.Spec.of("dialogue", data.vocab, codec=None, codebook_sizes=data.codebook_sizes, speakers={}, options={})
    assert spec.open(CONVERSATIONS).spec == spec == data.spec


def test_dialogue_codebook_sizes_include_eos():
    data = open_dialogue(CONVERSATIONS)
    assert data.codebook_sizes == data.spec.codebook_sizes == (1027,) * 16
    assert data[0]["labels"].max().item() == 1026


@pytest.mark.parametrize(
    ("one", "other", "difference"),
    [
        ([make_row(codec="encodec")], ([make_row(codec="dac")], {}), "codec: 'encodec' and 'dac'"),
        ([make_row(codec="mimi")], ([make_row(codec="fish")], {}), "codec: 'mimi'"),
        (ROWS, (ROWS, {"plan_schedule_mode": "pack"}), "plan_schedule_mode"),
        (ROWS, (ROWS, {"pad_token_id": 0}), "pad_token_id"),
        (ROWS, (ROWS, {"aligned": False}), "layout"),
    ],
)
def test_differences(one, other, difference):
    datasets = open_frames(one), open_frames(other[0], **other[1])
    (differences,) = datasets[0].spec.differences(datasets[1].spec)
    assert differences.startswith(difference)
    with pytest.raises(ValueError, match=difference):
        cot.mix(datasets, speakers="shared")


def test_differences_include_only_incompatible_options():
    plain = open_frames([make_row(speaker_id=77, codec="dac")], max_seq_len=99, reasoning_weight=2, plan_lookahead=0)
    assert open_frames(ROWS).spec.differences(plain.spec) == []
    differences = open_dialogue(CONVERSATIONS).spec.differences(
        open_dialogue(CONVERSATIONS, delay_tokens_len=20, tts_system_prompt="").spec
    )
    assert differences == ["delay_tokens_len: 12 and 20"]


def test_merge_is_commutative():
    sources = [
        open_frames([make_row(codec="dac")], max_seq_len=4000, plan_schedule_mode="stretch"),
        open_frames(ROWS, plan_schedule_mode="pack"),
        open_frames([make_row(pace="slow")], cot_mode="tags", max_seq_len=100),
    ]
    specs = [cot.mix(order).spec for order in permutations(sources)]
    assert all(spec == specs[0] for spec in [*specs, reduce(cot.Spec.merge, [data.spec for data in sources])])
    mixed = cot.mix(sources)
    assert (mixed.spec.plan.schedule_mode, mixed.spec.codec_name) == ("pack", "dac")
    assert (mixed.options.cot_mode, mixed.options.max_seq_len) == ("full", 4000)
    assert mixed.spec.keys.keys() == mixed[0].keys()


def test_explicit_options_override_inherited_options():
    planned, minimal = open_frames(ROWS, cot_mode="full", min_plan_coverage=0.5).spec, [make_row()]
    assert planned.open(minimal).spec.plan == planned.plan
    assert planned.open(minimal)[0]["plan_lengths"].item() == 0
    assert planned.open(ROWS, stage=1).spec.plan is None
    assert open_frames(ROWS, stage=1).spec.open(ROWS, cot_mode="full").spec.plan
    assert "PACE=x" in decode_tokens(open_frames(ROWS, stage="auto").spec.open([make_row(pace="x")], cot_mode="tags"))
    with pytest.raises(cot.DataError, check=lambda error: error.kind == "no row thinks"):
        planned.open(minimal, cot_mode="tags")


@pytest.mark.parametrize(("layout", "mode"), [(open_frames, "tags"), (open_frames, "tags+plan"), (open_flat, "tags")])
def test_tagged_rows_get_think_block_in_tag_modes(layout, mode):
    rows = [make_row(pace="slow"), make_row(plan=[make_word()], reasoning="So")]
    assert "<THINK>EMO=neutral PACE=slow PITCH=normal</THINK>" in decode_tokens(layout(rows, cot_mode=mode))
    assert ("<THINK>" in decode_tokens(layout(rows, cot_mode=mode, stage="auto"))) == (layout is open_flat)


@pytest.mark.parametrize(
    ("layout", "fields", "options"),
    [
        (open_frames, {}, {"cot_mode": "tags"}),
        (open_frames, {"pace": "slow"}, {"cot_mode": "tags", "stage": "auto"}),
        (open_frames, {"pace": "slow"}, {"cot_mode": "prose"}),
        (open_frames, {"reasoning": "So"}, {"cot_mode": "prose", "max_reasoning_tokens": 0}),
        (open_flat, {"pace": "slow"}, {"cot_mode": "tags", "stage": 1}),
        (open_flat, {"reasoning": "<THINK></THINK>"}, {"cot_mode": "prose"}),
    ],
)
def test_explicit_cot_mode_without_think_blocks_raises(layout, fields, options):
    with pytest.raises(cot.DataError, check=lambda error: error.kind == "no row thinks"):
        layout([make_row(**fields)], **options)
    assert len(layout([make_row(**fields)], **options | {"cot_mode": None})) == 1


def test_word_share_counts_the_words_that_batches_hold():
    short = open_frames(make_corpus(40), max_seq_len=70, overlong="truncate")
    data = cot.mix([open_frames([make_row()]), short.select(range(5, 30))])
    items = [item for item in data if item["plan_lengths"].item()]
    covered = sum(np.take(BIN_FRAMES, item["plan_bins"][:, 1].tolist()).sum() for item in items)
    assert data.word_share() == covered / sum((item["codes"][:, 0] >= 0).sum().item() for item in items)
    assert open_frames([make_row()]).word_share() == 1
