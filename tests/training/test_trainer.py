"""The training loop: convergence, interruption, data-parallel training and failures."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import mlx.core as mx
import numpy as np
import pytest
from runs import QUICK, SMALL, assert_same_losses, load_losses, load_metrics, read_all_files, run_train
from support import require_download

import mlx_cot as cot
from mlx_cot.models.checkpoints import Checkpoint, list_checkpoints
from mlx_cot.training.checkpointing import MetricsFile
from mlx_cot.training.data import get_default_validation_fraction
from mlx_cot.training.trainer import Trainer

LOSS_TERMS = ("text", "codes", "end", "move")


@contextmanager
def start_training_process(tiny_corpus, out, *flags, **environment):
    command = [sys.executable, "-m", "mlx_cot.train", tiny_corpus, "--out", out, "--steps", 100_000, *flags]
    with subprocess.Popen(
        list(map(str, command)), stderr=subprocess.PIPE, text=True, env=os.environ | environment
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def wait_for_step(run, step, child):
    path, deadline = run / "metrics.jsonl", time.monotonic() + 300
    while not (path.exists() and path.read_text().count("\n") >= step):
        assert child.poll() is None, child.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def start_two_ranks(tiny_corpus, out, *flags):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        hosts = [[f"127.0.0.1:{server.getsockname()[1]}"] for server in (first, second)]
    hostfile = out.parent / "hosts.json"
    hostfile.write_text(json.dumps(hosts))
    with ExitStack() as stack:
        yield [
            stack.enter_context(
                start_training_process(tiny_corpus, out, *flags, MLX_HOSTFILE=str(hostfile), MLX_RANK=rank)
            )
            for rank in "01"
        ]


@pytest.fixture(scope="module")
def finished_run(tiny_corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished_run")
    assert run_train(tiny_corpus, run, *QUICK, "--steps", 4, "--save-every", 1) == 0
    return run


@pytest.mark.parametrize("layout", ["frames", "delay", "flat"])
def test_defaults_reduce_the_loss_by_a_third_in_sixty_steps(tiny_corpus, tmp_path, layout):
    flags = ("--model", "tiny", "--steps", 60, "--tokenizer", "bytes", "--no-compile")
    assert run_train(tiny_corpus, tmp_path, *flags, "--layout", layout) == 0
    lines = load_metrics(tmp_path)
    assert [line["step"] for line in lines] == list(range(1, 61))
    assert lines[-1]["loss"] < lines[0]["loss"] * 2 / 3
    for line in lines:
        assert line["loss"] == pytest.approx(sum(line.get(f"{term}_loss", 0) for term in LOSS_TERMS))
        assert min(line["tokens_per_second"], line["peak_memory_bytes"]) > 0


def test_killed_run_resumes_with_the_losses_of_an_uninterrupted_run(tiny_corpus, tmp_path):
    flags = (*SMALL, "--compile", "--cfg-dropout", 0.3, "--save-every", 5, "--seed", 3, "--cooldown", 0)
    with start_training_process(tiny_corpus, tmp_path / "killed", *flags) as child:
        wait_for_step(tmp_path / "killed", 7, child)
    with (tmp_path / "killed/metrics.jsonl").open("a") as file:
        file.write('{"step": ')
    (tmp_path / "killed/.partial-checkpoint/vocab").mkdir(parents=True, exist_ok=True)
    steps = Checkpoint(tmp_path / "killed").state["step"] + 8
    assert run_train(tiny_corpus, tmp_path / "killed", "--resume", "--steps", steps) == 0
    assert run_train(tiny_corpus, tmp_path / "uninterrupted", *flags, "--steps", steps) == 0
    assert_same_losses(tmp_path / "killed", tmp_path / "uninterrupted")
    assert len(load_losses(tmp_path / "uninterrupted")) == steps


def test_two_ranks_match_gradient_accumulation_and_save_on_sigint(tiny_corpus, tmp_path):
    flags = (*QUICK, "--validation-fraction", 0.3, "--validate-every", 2, "--cfg-dropout", 0.3, "--cooldown", 0)
    with start_two_ranks(tiny_corpus, tmp_path / "ranks", *flags) as children:
        wait_for_step(tmp_path / "ranks", 6, children[0])
        children[1].send_signal(signal.SIGINT)
        assert [child.wait(120) for child in children] == [130, 130]
    assert Checkpoint(tmp_path / "ranks").state["step"] == load_metrics(tmp_path / "ranks")[-1]["step"]
    assert run_train(tiny_corpus, tmp_path / "single", *flags, "--accumulate", 2, "--steps", 6) == 0
    for actual, expected in zip(load_losses(tmp_path / "ranks"), load_losses(tmp_path / "single"), strict=False):
        assert actual == pytest.approx(expected, rel=1e-4)
    assert "validation_loss" in load_metrics(tmp_path / "single")[1]
    steps = len(load_metrics(tmp_path / "ranks")) + 1
    assert run_train(tiny_corpus, tmp_path / "ranks", "--resume", "--accumulate", 2, "--steps", steps) == 0


def test_rank_exits_with_an_error_when_its_peer_dies(tiny_corpus, tmp_path):
    with start_two_ranks(tiny_corpus, tmp_path / "run", *QUICK) as (first, second):
        wait_for_step(tmp_path / "run", 2, first)
        second.kill()
        assert first.wait(120) == 1
        assert "error: another rank has stopped" in first.stderr.read()


def test_sigint_saves_the_current_step(dataset, tmp_path):
    previous_handler = signal.getsignal(signal.SIGINT)
    trainer = Trainer(dataset("delay"), tmp_path, model="tiny", backbone="transformer", compile=False)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(lambda record: record["step"] == 2 and signal.raise_signal(signal.SIGINT))
    assert Checkpoint(tmp_path).state["step"] == len(load_metrics(tmp_path)) == 3
    assert signal.getsignal(signal.SIGINT) is previous_handler


def test_only_the_latest_checkpoints_are_kept(finished_run):
    assert sorted(path.name for path in finished_run.iterdir()) == [
        "checkpoint-000003",
        "checkpoint-000004",
        "config.toml",
        "metrics.jsonl",
    ]
    assert Checkpoint(finished_run).read_spec().vocab == cot.Vocab("bytes")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (QUICK, "already contains a run"),
        (("--resume", "--steps", 2), "already at step 4"),
        (("--resume", "--model", "small"), "model was 'tiny' and is 'small'"),
        (("--resume", "--backbone", "mamba2", "--seed", 1), "and is 'mamba2'; seed was 0 and is 1"),
        (("--resume", "--layout", "delay", "--allow-changes"), "reads the frames layout, not --layout delay"),
        (("--resume", "--max-tokens", 99), "batch_size was 3 and is None"),
        (("--resume", "--max-frames", 9), "rows was 7 and is 5"),
        (("--resume", "--learning-rate", 0.5), "learning_rate was 0.01 and is 0.5. Pass --allow-changes"),
        (("--resume", "--accumulate", 2), "accumulate x ranks was 1 and is 2"),
    ],
)
def test_incompatible_flags_leave_the_run_unchanged(tiny_corpus, finished_run, capsys, flags, message):
    before = read_all_files(finished_run)
    assert run_train(tiny_corpus, finished_run, *flags) == 1
    assert message in capsys.readouterr().err
    assert read_all_files(finished_run) == before


def test_finished_or_locked_run_is_left_unchanged(tiny_corpus, finished_run, capsys):
    before = read_all_files(finished_run)
    assert run_train(tiny_corpus, finished_run, "--resume") == 0
    lock_holder = MetricsFile(finished_run)
    assert run_train(tiny_corpus, finished_run, "--resume", "--steps", 9) == 1
    lock_holder.close()
    assert "another process is training" in capsys.readouterr().err
    assert read_all_files(finished_run) == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--resume",), "no checkpoint to resume"),
        (("--steps", 3, "--epochs", 3), "steps or epochs"),
        ((*QUICK, "--lora-rank", 4), "need a model with stored weights"),
        ((*QUICK, "--checkpoint", "best"), "--checkpoint best requires --model"),
        (("--model", "./nowhere"), "'./nowhere'"),
        ((*QUICK, "--layout", "flat", "--prosody"), "prosody=True requires"),
        (("--steps", 0), "steps must be"),
    ],
)
def test_invalid_flags_create_no_output_directory(tiny_corpus, tmp_path, capsys, flags, message):
    assert run_train(tiny_corpus, tmp_path / "run", *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_divergence_keeps_the_last_finite_checkpoint(tiny_corpus, tmp_path, capsys):
    assert run_train(tiny_corpus, tmp_path, *QUICK, "--steps", 2, "--save-every", 1, "--keep", 1) == 0
    before = read_all_files(tmp_path / "checkpoint-000002")
    resume = ("--resume", "--steps", 5, "--allow-changes", "--learning-rate")
    assert run_train(tiny_corpus, tmp_path, *resume, 1e38) == 1
    assert "checkpoint-000002 is intact" in capsys.readouterr().err
    assert list(map(read_all_files, list_checkpoints(tmp_path).values())) == [before]
    assert run_train(tiny_corpus, tmp_path, *resume, 1e-3) == 0
    assert [line["step"] for line in load_metrics(tmp_path)] == [1, 2, 3, 4, 5]


def test_a_failed_save_leaves_the_last_checkpoint(tiny_corpus, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    assert run_train(tiny_corpus, tmp_path, *QUICK, "--steps", 1, "--keep", 1) == 0
    monkeypatch.setattr(mx, "save_safetensors", raise_disk_full)
    assert run_train(tiny_corpus, tmp_path, "--resume", "--steps", 2) == 1
    expected_names = ["checkpoint-000001", "config-after-000001.toml", "config.toml", "metrics.jsonl"]
    assert sorted(path.name for path in tmp_path.iterdir()) == expected_names


def test_corrupt_and_newer_checkpoints_are_rejected(tiny_corpus, tmp_path):
    assert run_train(tiny_corpus, tmp_path, *QUICK, "--steps", 1) == 0
    directory = Checkpoint(tmp_path).directory
    os.truncate(directory / "model.safetensors", 20_000)
    with pytest.raises(ValueError, match=r"cannot read .*model\.safetensors"):
        cot.load_model(tmp_path)
    (directory / "state.json").write_text('{"format": 3}')
    with pytest.raises(ValueError, match="upgrade"):
        Checkpoint(tmp_path)


def test_default_validation_fraction_is_nonzero_only_for_large_corpora(dataset, tiny_rows):
    assert get_default_validation_fraction(dataset("flat")) == 0
    large_corpus = dataset(
        "flat",
        [{"prompt": "a", "speech_tokens": [index // 256, index // 16 % 16, index % 16]} for index in range(1000)],
    )
    assert 5 < len(large_corpus.split(get_default_validation_fraction(large_corpus))[1]) < 40


def test_language_model_requires_its_tokenizer(dataset, tmp_path):
    directory = require_download("EleutherAI/pythia-70m", "*.json", "model.safetensors")
    with pytest.raises(ValueError, match="needs its own tokenizer, not 'bytes'"):
        Trainer(dataset("aligned"), tmp_path, model=str(directory))
    data = dataset("aligned", tokenizer=str(directory))
    model = Trainer(data, tmp_path, model=str(directory)).model.eval()
    batch = data.collate([0])
    np.testing.assert_array_equal(model(batch), model.backbone(model.backbone.embed(batch["input_ids"])))
