"""A run with frozen weights always loads with the weights that it was trained on."""

import shutil
from pathlib import Path

import mlx.core as mx
import pytest
from huggingface_hub import constants
from rows import make_row, make_word, open_frames, write_jsonl
from runs import run_train
from support import require_module

import mlx_cot as cot
from mlx_cot.models import weights
from mlx_cot.models.base_weights import BaseMismatchError
from mlx_cot.models.checkpoints import Checkpoint
from mlx_cot.models.export import export_model
from mlx_cot.models.loading import AmbiguousModelError
from mlx_cot.training import validate

ROWS = [make_row(4 + index, prompt="ab", speaker="ann", plan=[make_word()]) for index in range(2)]
LORA = {"lora_rank": 2, "steps": 1, "compile": False, "dtype": "float32"}


@pytest.fixture(scope="module")
def shared_run(tmp_path_factory):
    require_module("mlx_lm")
    run = tmp_path_factory.mktemp("source")
    cot.Trainer(open_frames(ROWS, stage=1), run, model="tiny", steps=2, compile=False).run()
    return run


@pytest.fixture
def source(shared_run, tmp_path):
    return shutil.copytree(shared_run, tmp_path / "source")


def assert_run_reloads(run, model, data):
    assert validate(cot.load_model(run), data)["loss"] == pytest.approx(validate(model, data)["loss"], rel=1e-5)


def modify_norm(model):
    model.backbone.stack.norm.weight *= 3  # in place: the array object stays the same


@pytest.mark.parametrize("kind", ["export", "release", "lora run"])
def test_run_loads_after_its_local_base_is_deleted(source, release, tmp_path, kind):
    base, rows = tmp_path / "original", ROWS
    if kind == "export":
        export_model(source, base)
    elif kind == "release":
        case, directory = release("moss-realtime")
        base, rows = shutil.copytree(directory, base), case["rows"]
    else:
        cot.Trainer(cot.load_model(source).dataset(rows), base, model=source, **LORA).run()
    path, run = write_jsonl(tmp_path / "rows.jsonl", rows), tmp_path / "run"
    flags = ("--model", base, "--lora-rank", 2, "--no-compile")
    assert run_train(path, run, *flags, "--steps", 1) == 0
    shutil.rmtree(base)
    shutil.rmtree(source)
    assert run_train(path, run, *flags, "--steps", 2, "--resume") == 0
    export_model(run.rename(tmp_path / "moved"), tmp_path / "merged")
    assert cot.load_model(tmp_path / "merged").base.directory == tmp_path / "merged"


@pytest.mark.parametrize("change", ["modified", "pruned", "overwritten", "release modified"])
def test_modified_model_is_stored_as_the_base(source, release, tmp_path, change):
    rows, run = ROWS, tmp_path / "run"
    if change == "release modified":
        case, source = release("moss-realtime")
        rows = case["rows"]
    model = cot.load_model(source)
    if change == "pruned":
        shutil.rmtree(source)
    elif change == "overwritten":
        shutil.copyfile(source / "checkpoint-000001/model.safetensors", source / "checkpoint-000002/model.safetensors")
    else:
        modify_norm(model)
    data = model.dataset(rows)
    cot.Trainer(data, run, model=model, **LORA).run()
    assert model.base.directory == run / "base"
    assert_run_reloads(run, model, data)


def test_resume_requires_the_same_frozen_weights(source, tmp_path):
    first, same, unmodified = (cot.load_model(source) for _ in range(3))
    modify_norm(first)
    modify_norm(same)
    data, run = first.dataset(ROWS), tmp_path / "run"
    cot.Trainer(data, run, model=first, **LORA).run()
    with pytest.raises(BaseMismatchError) as caught:
        cot.Trainer(data, run, model=unmodified, resume=True, steps=2)
    assert caught.value.weight == "backbone.stack.norm.weight"
    assert_run_reloads(run, cot.Trainer(data, run, model=same, resume=True, steps=2).run(), data)


@pytest.mark.parametrize("change", [modify_norm, lambda model: model.backbone.stack.norm.unfreeze()])
def test_modified_frozen_weights_are_rejected_before_step_1(source, tmp_path, change):
    model = cot.load_model(source)
    trainer = cot.Trainer(model.dataset(ROWS), tmp_path / "run", model=model, **LORA)
    change(model)
    with pytest.raises(BaseMismatchError):
        trainer.run()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("is_pretrained", [False, True])
def test_lora_after_a_memory_error_equals_lora_on_a_fresh_model(source, release, tmp_path, is_pretrained):
    rows, overrides = [make_row(5, prompt="xyz", speaker="cy", plan=[make_word()])], {"cot_mode": "full", "stage": 2}
    if is_pretrained:
        case, source = release("moss-realtime")
        rows, overrides = case["rows"], {}
    model = cot.load_model(source)
    data = model.dataset(rows, **overrides)
    with pytest.raises(ValueError, match="--lora-rank"):
        cot.Trainer(data, tmp_path / "run", model=model, lora_rank=0, dtype="bfloat16", memory=0.01).run()
    cot.Trainer(data, tmp_path / "run", model=model, **LORA).run()
    cot.Trainer(data, tmp_path / "expected", model=source, **LORA).run()
    actual, expected = (Checkpoint(tmp_path / name).read_arrays("model.safetensors") for name in ("run", "expected"))
    assert actual.keys() == expected.keys()
    assert all(mx.allclose(actual[name], expected[name], atol=1e-5) for name in expected)
    assert_run_reloads(tmp_path / "run", model, data)


def test_a_hub_base_is_fetched_again_at_its_original_revision(release, tmp_path, monkeypatch):
    case, original = release("moss-realtime")
    latest_revision = "a" * 40

    def fetch_from_fake_hub(repository, patterns, revision=None):
        directory = tmp_path / "cache/snapshots" / (revision or latest_revision)
        if not directory.exists():
            shutil.copytree(original, directory)
            if directory.name != "a" * 40:
                (directory / "model.safetensors").write_bytes(b"other weights")
        return directory

    monkeypatch.setattr(weights, "fetch_from_hub", fetch_from_fake_hub)
    data, run = cot.load_model(original).dataset(case["rows"]), tmp_path / "run"
    cot.Trainer(data, run, model="owner/model", **LORA).run()
    assert not (run / "base").exists()
    shutil.rmtree(tmp_path / "cache")
    latest_revision = "b" * 40
    assert cot.load_model(run).base.directory.name == "a" * 40


def test_replaced_base_is_rejected_before_step_1(source, tmp_path):
    trainer = cot.Trainer(cot.load_model(source).dataset(ROWS), tmp_path / "run", model=source, **LORA)
    (source / "checkpoint-000001/model.safetensors").replace(source / "checkpoint-000002/model.safetensors")
    with pytest.raises(ValueError, match="changed after they were loaded"):
        trainer.run()


def test_the_base_of_a_failed_attempt_is_replaced(source, tmp_path):
    run = tmp_path / "run"
    shutil.copytree(source / "checkpoint-000001", run / "base")
    (run / "metrics.jsonl").touch()
    data = cot.load_model(source).dataset(ROWS)
    model = cot.Trainer(data, run, model=source, **LORA).run()
    shutil.rmtree(source)
    assert_run_reloads(run, model, data)


def test_base_finds_an_earlier_checkpoint_of_a_moved_run(source, tmp_path):
    data, run = cot.load_model(source).dataset(ROWS), tmp_path / "run"
    cot.Trainer(data, run, model=source / "checkpoint-000001", **LORA).run()
    shutil.rmtree(run / "base")
    moved = source.rename(tmp_path / "moved")
    assert cot.load_model(run, base=moved).base.directory == moved / "checkpoint-000001"


def test_a_run_that_release_0_2_wrote_into_its_own_base_loads(source, tmp_path):
    export, run = tmp_path / "export", tmp_path / "run"
    export_model(source, export)
    data = cot.load_model(export).dataset(ROWS)
    model = cot.Trainer(data, run, model=export, **LORA).run()
    (run / "checkpoint-000001").rename(export / "checkpoint-000001")
    shutil.rmtree(run)
    assert_run_reloads(export, model, data)


def test_a_directory_named_best_must_hold_the_best_step(tmp_path):
    require_module("mlx_lm")
    options = {"model": "tiny", "steps": 2, "compile": False, "validation": open_frames([make_row(9)])}
    cot.Trainer(open_frames(ROWS), tmp_path, **options).run()
    with pytest.raises(ValueError, match="conflicts"):
        Checkpoint(tmp_path / "best", 1)
    export_model(tmp_path, tmp_path / "best", checkpoint=1)
    with pytest.raises(ValueError, match="ambiguous"):
        cot.load_model(tmp_path / "best")
    shutil.rmtree(tmp_path / "best")
    export_model(tmp_path, tmp_path / "best", checkpoint="best")
    assert Checkpoint(tmp_path / "best").directory == tmp_path / "best"


def test_a_directory_that_shadows_a_downloaded_model_is_ambiguous(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    data = cot.load_model(shutil.copytree(source, "owner/voice")).dataset(ROWS)
    write_jsonl(tmp_path / "hub/models--owner--voice/snapshots/main/config.json", [{}])
    for load in (cot.load_model, cot.Generator.load, lambda name: cot.Trainer(data, "run", model=name)):
        with pytest.raises(AmbiguousModelError):
            load("owner/voice")
        load("./owner/voice")
        load(Path("owner/voice"))
