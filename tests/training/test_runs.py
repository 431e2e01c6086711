"""A run's training rows, validation rows, checkpoints and memory limit."""

import dataclasses
import json
import os
import shutil

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
import numpy as np
import pytest
import support
from rows import make_corpus, make_row, open_frames, write_jsonl
from runs import QUICK, assert_same_losses, load_metrics, read_all_files, run_train

import mlx_cot as cot
from mlx_cot import training
from mlx_cot.cli import export, generate
from mlx_cot.models.checkpoints import Checkpoint, list_checkpoints
from mlx_cot.training.optimizer import compute_learning_rate
from mlx_cot.training.options import TrainOptions

TINY = {"model": "tiny", "compile": False}


@pytest.mark.parametrize("keywords", [{"epochs": 3}, {"batches": {"epochs": 3}}])
def test_epochs_visit_each_row_once_per_epoch(dataset, tmp_path, keywords):
    data, records = dataset("flat"), []
    keywords = keywords | {"batches": keywords.get("batches", {}) | {"batch_size": 3}}
    trainer = cot.Trainer(data, tmp_path, accumulate=2, **TINY, **keywords)
    trainer.run(records.append)
    assert sum(record["tokens"] for record in records) == 3 * data.lengths.sum()
    assert len(records) == trainer.steps == Checkpoint(tmp_path).state["step"]


def test_epochs_resume_and_extend(tiny_corpus, tmp_path):
    assert run_train(tiny_corpus, tmp_path / "resumed", *QUICK, "--cooldown", 0, "--epochs", 1) == 0
    assert run_train(tiny_corpus, tmp_path / "resumed", "--resume", "--epochs", 2) == 0
    assert run_train(tiny_corpus, tmp_path / "uninterrupted", *QUICK, "--cooldown", 0, "--epochs", 2) == 0
    assert_same_losses(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert load_metrics(tmp_path / "uninterrupted")[-1]["epoch"] == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batches": {"rank": 1}}, "rank"),
        ({"epochs": 2, "batches": {"epochs": 3}}, "epochs=2"),
        ({"optimizer": optimizers.SGD(0.1), "learning_rate": 1}, "learning_rate"),
    ],
)
def test_inapplicable_options_are_rejected(dataset, tmp_path, keywords, message):
    with pytest.raises(ValueError, match=message):
        cot.Trainer(dataset("flat"), tmp_path, **TINY, **keywords)


def test_validation_rows_in_the_training_directory_are_excluded(tmp_path, capsys):
    rows = make_corpus(12)
    write_jsonl(tmp_path / "corpus/train.jsonl", [*rows[:8], rows[8] | {"prompt": "Another transcript"}])
    validation = write_jsonl(tmp_path / "corpus/val.jsonl", rows[8:])
    assert run_train(tmp_path / "corpus", tmp_path / "run", *QUICK, "--validation", validation, "--steps", 1) == 0
    assert "8 rows, validating on 4" in capsys.readouterr().err
    assert run_train(validation, tmp_path / "second", *QUICK, "--validation", validation) == 1
    assert "every training row" in capsys.readouterr().err


@pytest.mark.parametrize(
    "overrides", [{"codec": "fish"}, {"plan_schedule_mode": "pack"}, {"plan_lookahead": 0}], ids=str
)
def test_incompatible_validation_rows_are_rejected(tmp_path, overrides):
    data, validation = (
        open_frames(make_corpus(4), codec="mimi"),
        open_frames(make_corpus(4, seed=1), **{"codec": "mimi"} | overrides),
    )
    with pytest.raises(ValueError, match=next(iter(overrides))):
        cot.Trainer(data, tmp_path, validation=validation, **TINY)


def test_speakers_of_two_corpora_are_matched_by_name(tmp_path):
    files = [
        write_jsonl(tmp_path / f"{name}.jsonl", [make_row(frames, speaker=name, speaker_id=0)] * 2)
        for name, frames in (("alice", 4), ("bob", 5))
    ]
    validation = write_jsonl(tmp_path / "validation.jsonl", [make_row(6, speaker="bob", speaker_id=0)])
    assert run_train(files, tmp_path / "run", *QUICK, "--steps", 1, "--validation", validation) == 0
    model = cot.load_model(tmp_path / "run")
    assert model.spec.speakers == {0: "alice", 1: "bob"}
    assert model.dataset(validation)[0]["speaker_ids"] == 1
    assert training.validate(model, open_frames(validation))["loss"] == pytest.approx(
        load_metrics(tmp_path / "run")[0]["validation_loss"]
    )


def test_best_checkpoint_is_kept_and_selectable(tmp_path, capsys):
    path, run = write_jsonl(tmp_path / "a.jsonl", make_corpus(12, longest=6)), tmp_path / "run"
    flags = ("--validation-fraction", 0.3, "--validate-every", 2, "--save-every", 5, "--keep", 1)
    assert run_train(path, run, *QUICK, *flags, "--steps", 20) == 0
    assert run_train(path, run, "--resume", "--steps", 40) == 0
    best = min(load_metrics(run), key=lambda line: line.get("validation_loss", np.inf))["step"]
    assert best < 35
    assert list(list_checkpoints(run)) == [best, 40]
    assert f"is at step {best}: {run}/checkpoint-{best:06d}" in capsys.readouterr().err

    steps_by_selector = {"best": best, "latest": 40, best: best}
    assert all(Checkpoint(run, selector).state["step"] == step for selector, step in steps_by_selector.items())
    assert export.main([str(run), "--checkpoint", "best", "--out", str(tmp_path / "out")]) == 0
    assert Checkpoint(tmp_path / "out").state["step"] == Checkpoint(run / "best").state["step"] == best
    assert generate.main([str(run), "--checkpoint", "7", "--text", "a"]) == 1
    assert "has no checkpoint '7'" in capsys.readouterr().err
    assert run_train(path, tmp_path / "next", "--model", run, "--checkpoint", "best", "--steps", 1, "--no-compile") == 0
    assert Checkpoint(tmp_path / "next").state["options"]["model"].endswith(f"{best:06d}")


@pytest.mark.parametrize("link", ["checkpoint", "every file", "hard links"])
def test_resuming_a_linked_fork_leaves_its_parent_unchanged(tiny_corpus, tmp_path, link):
    first, fork = tmp_path / "first", tmp_path / "fork"
    assert run_train(tiny_corpus, first, *QUICK, "--steps", 2, "--save-every", 1, "--keep", 1) == 0
    before = read_all_files(first)
    if link == "checkpoint":
        fork.mkdir()
        (fork / "checkpoint-000002").symlink_to(first / "checkpoint-000002")
    else:
        shutil.copytree(first, fork, copy_function=os.symlink if link == "every file" else os.link)
    (fork / ".partial-checkpoint").symlink_to(first / "checkpoint-000002")
    for steps in (3, 5):
        assert run_train(tiny_corpus, fork, "--resume", "--steps", steps) == 0
    assert read_all_files(first) == before
    config_files = {"config.toml", "config-after-000003.toml", *["config-after-000002.toml"] * (link != "checkpoint")}
    assert {path.name for path in fork.iterdir()} == {"checkpoint-000005", "metrics.jsonl", *config_files}


def test_resume_without_a_checkpoint_changes_no_files(tiny_corpus, tmp_path, capsys):
    assert run_train(tiny_corpus, tmp_path, *QUICK, "--steps", 3, "--keep", 1) == 0
    shutil.rmtree(tmp_path / "checkpoint-000003")
    for line_count, flags, message in (
        (3, QUICK, "no checkpoint: restore"),
        (3, ["--resume"], "no checkpoint: restore"),
        (1, ["--resume"], "without --resume"),
    ):
        (tmp_path / "metrics.jsonl").write_text(
            "".join(json.dumps(line) + "\n" for line in load_metrics(tmp_path)[:line_count])
        )
        before = read_all_files(tmp_path)
        assert run_train(tiny_corpus, tmp_path, *flags) == 1
        assert message in capsys.readouterr().err
        assert read_all_files(tmp_path) == before
    assert run_train(tiny_corpus, tmp_path, *QUICK, "--steps", 2) == 0  # the run failed during its first save


def test_corrupt_state_error_names_the_file(tiny_corpus, tmp_path, capsys):
    assert run_train(tiny_corpus, tmp_path / "run", *QUICK, "--steps", 1) == 0
    stored = shutil.copytree(support.ROOT / "tests/data/release_0_1/runs/flat", tmp_path / "old")
    for run in (tmp_path / "run", stored):
        path = Checkpoint(run).directory / "state.json"
        state = json.loads(path.read_text())
        required_keys = (
            state.keys()
            - {"previous_best_steps", "defaulted_options", "cooldown_offset", "prefetch", "trained_frames"}
            - {"seed", "layout", "held_out"}
        )
        corrupt_states = [{key: state[key] for key in state.keys() - {missing_key}} for missing_key in required_keys]
        corrupt_states += [
            state | {"model": {**state["model"], key: 7}} for key in state["model"].keys() & {"config", "spec"}
        ]
        corrupt_states += [state | {"model": {"family": "utterance"}}, state | {"options": []}]
        for fields in corrupt_states:
            path.write_text(json.dumps(fields))
            capsys.readouterr()
            assert run_train(tiny_corpus, run, "--resume") == 1
            assert "state.json" in capsys.readouterr().err


def test_resume_with_added_rows_requires_allow_changes(tmp_path, capsys):
    rows = [make_row(3 + index, prompt="ab", speaker="ann") for index in range(4)]
    path, run = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run"
    assert run_train(path, run, *QUICK, "--steps", 3, "--codec", "mimi") == 0
    write_jsonl(path, [make_row(9, prompt="xyz", speaker="al"), *rows])
    assert run_train(path, run, "--resume", "--steps", 6) == 1
    assert "rows was 4 and is 5" in capsys.readouterr().err
    assert run_train(path, run, "--resume", "--steps", 6, "--allow-changes") == 0
    assert "restarts" in capsys.readouterr().err
    model = cot.load_model(run)
    assert model.spec.speakers[0] == "ann"
    assert sorted(model.spec.speakers.values()) == ["al", "ann"]
    assert model.backbone.map_token_ids(mx.array(list(b"xyz"))).min() > 0
    assert run_train(path, run, "--resume", "--steps", 7) == 0


class CustomModel(nn.Module):
    """Uses MLX's global random state for dropout, and reads an extra column."""

    def __init__(self, data):
        super().__init__()
        self.tokens = nn.Embedding(len(data.vocab), 8)
        self.languages = nn.Embedding(2, 8)
        self.dropout = nn.Dropout(0.5)

    def losses(self, batch):
        hidden = self.dropout(self.tokens(batch["input_ids"]) + self.languages(batch["language"])[:, None])
        return {"text": training.text_loss(hidden, self.tokens.weight, batch)}


@pytest.mark.parametrize("compile", [True, False])
def test_custom_model_and_optimizer_support_resume_and_validation(tmp_path, compile):
    data = open_frames(make_corpus(16, longest=6, language=1), extra_columns=["language"])

    def train(out, steps, seed, **keywords):
        mx.random.seed(seed)
        model, optimizer = CustomModel(data), optimizers.SGD(optimizers.cosine_decay(0.5, 6), momentum=0.9)
        keywords |= {"validation_fraction": 0.3, "validate_every": 3, "accumulate": 2, "batches": {"batch_size": 2}}
        assert (
            cot.Trainer(data, out, model=model, optimizer=optimizer, steps=steps, compile=compile, **keywords).run()
            is model
        )

    train(tmp_path / "uninterrupted", 6, seed=0)
    train(tmp_path / "resumed", 3, seed=0)
    train(tmp_path / "resumed", 6, seed=1, resume=True)
    assert_same_losses(tmp_path / "resumed", tmp_path / "uninterrupted")
    lines = load_metrics(tmp_path / "resumed")
    assert lines[5]["validation_loss"] < lines[2]["validation_loss"]
    assert lines[5]["learning_rate"] < lines[0]["learning_rate"] == 0.5
    with pytest.raises(ValueError, match="your own class"):
        cot.load_model(tmp_path / "uninterrupted")
    with pytest.raises(ValueError, match="optimizer was 'SGD' and is 'AdamW'"):
        cot.Trainer(
            data,
            tmp_path / "uninterrupted",
            model=CustomModel(data),
            resume=True,
            allow_changes=True,
            batches={"batch_size": 2},
        )


def test_micro_batching_does_not_change_losses(tmp_path, capsys):
    rows = tmp_path / "rows.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in make_corpus(24, levels=2)))
    flags = ["--model", "tiny", "--tokenizer", "bytes", "--codec", "mimi", "--steps", "3", "--batch-size", "24"]
    assert run_train(rows, tmp_path / "unlimited", *flags) == 0
    assert "whole batches" in capsys.readouterr().err
    # In a subprocess, because arrays allocated by other tests would count toward the peak.
    assert (
        " micro-batches of up to "
        in support.run_module("train", rows, "--out", tmp_path / "limited", *flags, "--memory", 0.1).stderr
    )
    assert max(line["peak_memory_bytes"] for line in load_metrics(tmp_path / "limited")) < 0.1e9
    assert_same_losses(tmp_path / "unlimited", tmp_path / "limited")


def test_insufficient_memory_fails_before_step_1(tiny_corpus, tmp_path, capsys):
    assert run_train(tiny_corpus, tmp_path / "run", "--model", "large", "--tokenizer", "bytes", "--memory", 1) == 1
    message = capsys.readouterr().err
    assert "limit is 1.00 GB. Try a --max-seq-len under" in message
    assert "a smaller --model" in message
    assert not (tmp_path / "run").exists()


def test_step_synchronizes_with_the_device_once(dataset, tmp_path, monkeypatch):
    eval_calls, original_eval = [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: eval_calls.append(1) or original_eval(*arrays))
    counts = []
    cot.Trainer(dataset("aligned"), tmp_path, model="tiny", steps=4).run(lambda _: counts.append(len(eval_calls)))
    assert counts[3] - counts[2] == 1


def test_learning_rate_follows_warmup_stable_decay():
    options = TrainOptions(learning_rate=1, warmup=10, cooldown=0.5)
    rates = [compute_learning_rate(step, 198, options) for step in (1, 10, 99, 100, 149, 198)]
    assert rates == pytest.approx([0.1, 1, 1, 0.99, 0.5, 0.01])
    assert (
        compute_learning_rate(100, 100, options, cooldown_offset=100)
        == compute_learning_rate(298, 298, dataclasses.replace(options, cooldown=0))
        == 1
    )
