import gc
import json
import random
import shutil
import socket
import subprocess
import sys
import threading
from itertools import islice
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import make_conversations, make_corpus, open_dialogue, open_flat, open_frames, to_lists, write_jsonl

import mlx_cot as cot

STORED = Path(__file__).parent.parent / "data"
ROWS = make_corpus(41, longest=20)
options = st.builds(
    lambda size, rest: size | rest,
    st.sampled_from([{"batch_size": 4}, {"batch_size": 7}, {"max_tokens": 900}]),
    st.fixed_dictionaries(
        {"max_shapes": st.sampled_from([None, 2, 16]), "shuffle": st.booleans(), "heaviest_first": st.booleans()}
    ),
)
kinds = st.sampled_from(["frames", "delay", "flat", "dialogue", "mix"])


@pytest.fixture(scope="module")
def datasets():
    parts = [open_frames(ROWS[:30], cfg_dropout=0.5), open_frames(ROWS[30:], cot_mode="none")]
    return {
        "frames": open_frames(ROWS, cfg_dropout=0.3),
        "delay": open_frames(ROWS, aligned=False, plan_schedule_mode="pack"),
        "flat": open_flat(ROWS, level_cycle=2, semantic_weight=2),
        "dialogue": open_dialogue(make_conversations(23), tts_system_prompt=""),
        "mix": cot.mix(parts, [1, 2], speakers="offset"),
    }


def list_row_ids(batches):
    return [index for batch in batches for index in batch["row_ids"].tolist() if index >= 0]


def list_prefetch_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("mlx_cot")]


@given(st.sampled_from(["delay", "flat", "dialogue"]), options)
def test_batch_holds_its_rows_and_then_only_padding(datasets, kind, options):
    data = datasets[kind]
    padding = {"labels": -100, "residual_codes": -100, "row_ids": -1, "speaker_ids": -1, "codes": -1}
    padding |= dict.fromkeys(("plan_schedule", "plan_slots", "plan_bins", "word_indices"), -1)
    padding["input_ids"] = [data.pad_id] + [1024] * 16 if kind == "dialogue" else data.pad_id
    for batch in islice(cot.iterate_batches(data, rank=2, world_size=3, **options), 0, None, 2):
        for key, array in batch.items():
            expected = np.broadcast_to(padding.get(key, 0), array.shape).astype(np.asarray(array).dtype)
            for batch_index, index in enumerate(batch["row_ids"].tolist()):
                if index >= 0:
                    item = np.asarray(data[index][key])
                    expected[(batch_index, *map(slice, item.shape))] = item
            np.testing.assert_array_equal(np.asarray(array), expected, err_msg=key)


@given(kinds, options, st.integers(0, 30), st.sampled_from([0, 3]), st.booleans())
def test_resume_matches_uninterrupted_run(datasets, kind, options, steps, prefetch, drop_last):
    def start_iterator(**more):
        return cot.iterate_batches(datasets[kind], epochs=2, drop_last=drop_last, **options, **more)

    uninterrupted, first, second = (
        start_iterator(),
        start_iterator(prefetch=prefetch),
        start_iterator(prefetch=prefetch),
    )
    received = [to_lists(batch) for batch in islice(first, steps)]
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    received += map(to_lists, second)
    assert received == list(map(to_lists, uninterrupted))
    assert len(received) == len(uninterrupted)


@given(kinds, options, st.lists(st.tuples(st.integers(1, 5), st.integers(0, 4)), max_size=3), st.integers(1, 5))
def test_any_change_of_world_size_loses_and_repeats_no_row(datasets, kind, options, run_segments, last_size):
    data, state, seen = datasets[kind], None, []
    for size, steps in [*run_segments, (last_size, None)]:
        ranks = [cot.iterate_batches(data, epochs=2, rank=rank, world_size=size, **options) for rank in range(size)]
        for batches in ranks if state else ():
            batches.load_state_dict(state)
        for step in zip(*(islice(batches, steps) for batches in ranks), strict=True):
            seen += list_row_ids(step)
        state = ranks[0].state_dict()
        assert all(batches.state_dict() == state for batches in ranks)
    assert seen == list_row_ids(cot.iterate_batches(data, epochs=2, **options))


def test_resume_builds_no_skipped_batch(monkeypatch):
    data, built = open_frames(ROWS), []
    first, second = (cot.iterate_batches(data, 1, epochs=3) for _ in range(2))
    assert len(list(islice(first, 120))) == 120
    build = data.build
    monkeypatch.setattr(data, "build", lambda request: built.extend(request.rows) or build(request))
    second.load_state_dict(first.state_dict())
    assert list_row_ids(second) == built
    assert len(built) == 3


def test_state_is_independent_of_corpus_path(tmp_path):
    first = cot.iterate_batches(open_frames(write_jsonl(tmp_path / "here" / "a.jsonl", ROWS)), 4)
    next(first)
    state = first.state_dict()
    assert len(json.dumps(state)) < 1500
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    second = cot.iterate_batches(open_frames(moved, cache_dir=tmp_path / "other"), 4, epochs=1, prefetch=2)
    second.load_state_dict(state)
    assert list_row_ids(second) == list_row_ids(first)


@pytest.mark.parametrize(
    ("data", "more", "difference"),
    [
        (lambda: open_frames(ROWS), {"seed": 1}, "seed was 0 and is 1"),
        (lambda: open_frames(ROWS[1:]), {}, "rows was 41 and is 40"),
        (lambda: open_frames(ROWS[::-1]), {}, "rows differ"),
        (lambda: open_frames([ROWS[0] | {"speaker_id": 99}, *ROWS[1:]]), {}, "rows differ"),
        (lambda: open_frames(ROWS, cfg_dropout=0.5), {}, "cfg_dropout was 0.0 and is 0.5"),
        (lambda: open_frames(ROWS, tokenizer=cot.Vocab("bytes", 9)), {}, "vocabulary"),
        (lambda: open_flat(ROWS), {}, "layout was 'frames' and is 'flat'"),
        (lambda: cot.mix([open_frames(ROWS)]), {}, "mixed frames"),
    ],
)
def test_state_of_another_run_is_rejected(data, more, difference):
    state = cot.iterate_batches(open_frames(ROWS), 4).state_dict()
    with pytest.raises(ValueError, match=difference):
        cot.iterate_batches(data(), 4, **more).load_state_dict(state)


@pytest.mark.parametrize("corruption", [{"format": 99}, {"batch": -1}, {"batch": 999}, {"epoch": "1"}, {"data": None}])
def test_malformed_state_is_rejected(corruption):
    batches = cot.iterate_batches(open_frames(ROWS), 4)
    with pytest.raises(ValueError, match=f"state.*{next(iter(corruption))}"):
        batches.load_state_dict(batches.state_dict() | corruption)


def test_unknown_sampler_version_restarts_epoch():
    batches = cot.iterate_batches(open_frames(ROWS), 4, epochs=2)
    assert len(list(islice(batches, 14))) == 14
    state = batches.state_dict()
    state["planner"] += 1
    with pytest.warns(UserWarning, match="epoch 1 restarts.*planner"):
        batches.load_state_dict(state)
    assert sorted(list_row_ids(batches)) == list(range(41))


@pytest.mark.parametrize("kind", ["frames", "flat", "dialogue", "mix"])
def test_stored_states_still_resume(datasets, kind):
    """These states were saved in format 1. Never regenerate them: migrate."""
    stored = json.loads((STORED / "states_format_1.json").read_text())[kind]
    batches = cot.iterate_batches(datasets[kind], epochs=2, **stored["state"]["options"])
    batches.load_state_dict(stored["state"])
    assert [[batch["row_ids"].tolist(), batch["attention_mask"].sum().item()] for batch in batches] == stored["rest"]


def test_prompt_dropout_depends_on_seed_epoch_and_row():
    data = open_frames(make_corpus(400, longest=3), cfg_dropout=0.25)

    def find_dropped_prompts(epoch=0, **more):
        batches, actual = cot.iterate_batches(data, epochs=epoch + 1, **more), set()
        for batch in islice(batches, epoch * len(batches) // (epoch + 1), None):
            pairs = zip(batch["row_ids"].tolist(), batch["attention_mask"].sum(axis=1).tolist(), strict=True)
            actual |= {index for index, length in pairs if index >= 0 and length < data.lengths[index]}
        return actual

    assert 70 < len(find_dropped_prompts()) < 130
    assert find_dropped_prompts() == find_dropped_prompts(max_tokens=999, shuffle=False)
    assert find_dropped_prompts() not in (find_dropped_prompts(epoch=1), find_dropped_prompts(seed=1))
    assert all(data.decode(item).prompt for item in data)


def test_no_global_random_state_is_used(datasets):
    before = random.getstate(), np.random.get_state()[1].tolist()
    assert list_row_ids(cot.iterate_batches(datasets["mix"], 4))
    assert (random.getstate(), np.random.get_state()[1].tolist()) == before


def test_compiled_function_traces_at_most_max_shapes_times():
    """MLX may trace a signature again, as when its cache is erased or the stream changes. So signatures are counted."""
    traces = set()

    @mx.compile
    def step(batch):
        traces.add(tuple((key, array.shape, array.dtype) for key, array in batch.items()))
        return batch["loss_weights"].sum()

    for batch in cot.iterate_batches(
        open_frames(make_corpus(300), cfg_dropout=0.5), max_tokens=1000, max_shapes=4, epochs=3
    ):
        mx.eval(step(batch))
    assert 1 < len(traces) <= 4


def test_infinite_and_exhausted_iterators(datasets):
    endless = cot.iterate_batches(datasets["flat"], 41, epochs=None)
    assert len(list(islice(endless, 9))) == endless.epoch == 9
    with pytest.raises(TypeError, match="epochs=None"):
        len(endless)
    once = cot.iterate_batches(datasets["flat"], 41)
    assert len(list(once)) == 1
    with pytest.warns(UserWarning, match="epochs"):
        assert not list(once)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 2, "max_tokens": 999}, "batch_size.*max_tokens"),
        ({"batch_size": 0}, "batch_size"),
        ({"rank": 2, "world_size": 2}, "world_size.*rank 2"),
        ({"world_size": 2}, "world_size=2.*rank"),
        ({"batch_size": 99, "drop_last": True}, "drop_last=True"),
    ],
)
def test_invalid_options_raise(datasets, options, message):
    with pytest.raises(ValueError, match=message):
        cot.iterate_batches(datasets["flat"], **options)


def test_early_exit_stops_prefetch_thread(datasets):
    batches = cot.iterate_batches(datasets["frames"], 2, prefetch=4, epochs=None)
    for _ in batches:
        assert list_prefetch_threads()
        break
    assert not list_prefetch_threads()

    def build_with_error():
        for _ in batches:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_with_error()
    assert not list_prefetch_threads()
    gc.disable()
    try:
        next(cot.iterate_batches(datasets["frames"], 2, prefetch=4, epochs=None))
        assert not list_prefetch_threads()
    finally:
        gc.enable()


def test_prefetch_error_propagates_and_keeps_position(monkeypatch):
    data = open_frames(ROWS)
    batches = cot.iterate_batches(data, 4, prefetch=2)
    with monkeypatch.context() as patch:
        patch.setattr(data, "build", lambda request: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            next(batches)
    assert not list_prefetch_threads()
    assert sorted(list_row_ids(batches)) == list(range(41))


def test_two_process_ring_backend(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ROWS)
    with socket.socket() as one, socket.socket() as two:
        for listener in (one, two):
            listener.bind(("127.0.0.1", 0))
        hosts = [[f"127.0.0.1:{listener.getsockname()[1]}"] for listener in (one, two)]
    (tmp_path / "hosts.json").write_text(json.dumps(hosts))
    program = """
import json, sys, mlx.core as mx, mlx_cot as cot
batches = cot.iterate_batches(cot.FrameDataset(sys.argv[1], tokenizer="bytes"), 4, prefetch=2)
rows, total = [], 0
for batch in batches:
    rows += [index for index in batch["row_ids"].tolist() if index >= 0]
    total += mx.distributed.all_sum((batch["row_ids"] >= 0).sum(), stream=mx.cpu).item()
print(json.dumps([batches.rank, batches.world_size, total, rows]))
"""
    line = ["env", f"MLX_HOSTFILE={tmp_path / 'hosts.json'}"]
    ranks = [
        subprocess.Popen([*line, f"MLX_RANK={rank}", sys.executable, "-c", program, path], stdout=subprocess.PIPE)
        for rank in range(2)
    ]
    try:
        results = [json.loads(process.communicate(timeout=90)[0]) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [result[:3] for result in results] == [[0, 2, 41], [1, 2, 41]]
    assert sorted(results[0][3] + results[1][3]) == list(range(41))
