"""Fine-tuning a run, a pretrained TTS model or a language model, and exporting the result."""

import hashlib
import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten
from releases import CASES
from rows import make_conversations, make_corpus, make_row, make_word, write_jsonl
from runs import QUICK, assert_same_losses, load_metrics, run_train
from support import require_module

import mlx_cot as cot
from mlx_cot.cli import export, generate
from mlx_cot.models.checkpoints import Checkpoint
from mlx_cot.models.weights import read_tensors
from mlx_cot.training import validate

FAST = ("--no-compile", "--warmup", 1)


def export_run(run, out, *flags):
    assert export.main([str(run), "--out", str(out), *map(str, flags)]) == 0
    return out


def compute_loss(name, rows):
    model = cot.load_model(name)
    return validate(model, model.dataset(rows))["loss"]


@pytest.fixture(scope="module")
def base_run(tmp_path_factory):
    """A run at stage 1 with two speakers, and its rows."""
    require_module("mlx_lm")
    directory = tmp_path_factory.mktemp("base_run")
    rows = [
        make_row(4 + index, prompt="ab", speaker=("ann", "bo")[index % 2], plan=[make_word()]) for index in range(6)
    ]
    assert (
        run_train(write_jsonl(directory / "a.jsonl", rows), directory / "run", *QUICK, "--stage", 1, "--steps", 12) == 0
    )
    return directory / "run", rows


@pytest.mark.filterwarnings("ignore:the model")
def test_fine_tuning_adds_tokens_speakers_and_plans_without_changing_outputs(base_run, tmp_path):
    run, rows = base_run
    new_corpus = write_jsonl(
        tmp_path / "new.jsonl", [make_row(5, prompt="xy", speaker="cy", speaker_id=0, plan=[make_word()], pace="slow")]
    )
    flags = ("--model", run, "--cot-mode", "full", "--steps", 1, "--learning-rate", 0, *FAST)
    assert run_train(new_corpus, tmp_path / "run", *flags) == 0
    before, after = cot.load_model(run), cot.load_model(tmp_path / "run")
    assert after.spec.speakers == {0: "ann", 1: "bo", 2: "cy"}
    assert ("plan" in before, "plan" in after) == (False, True)
    batch = before.dataset(rows).collate(range(6))
    np.testing.assert_allclose(after(batch), before(batch), atol=1e-5)
    *known, added = np.array(after.speaker.embedding.weight)
    assert np.linalg.norm(added - np.mean(known, axis=0)) < 0.2 * np.linalg.norm(known[0] - known[1])
    assert len(cot.Generator(after, compile=False)("xy", speaker="cy", pace="slow", attempts=1).plan) == 1


def test_incompatible_rows_are_rejected(base_run, tmp_path, capsys):
    assert (
        run_train(write_jsonl(tmp_path / "a.jsonl", [make_row(levels=2)]), tmp_path / "run", "--model", base_run[0])
        == 1
    )
    assert "2 levels, but levels=3" in capsys.readouterr().err
    with pytest.raises(ValueError, match="cannot read these rows: layout"):
        cot.Trainer(cot.FlatDataset(base_run[1], tokenizer="bytes"), tmp_path / "run", model=base_run[0])


def test_lora_run_loads_after_its_base_run_is_deleted(base_run, tmp_path):
    base = shutil.copytree(base_run[0], tmp_path / "base")
    model = cot.load_model(base)
    rows = [make_row(5, prompt="abz", speaker="cy")]
    data = model.dataset(rows)
    assert cot.Trainer(data, tmp_path / "run", model=model, lora_rank=2, steps=3, compile=False).run() is model
    saved = Checkpoint(tmp_path / "run").read_arrays("model.safetensors")
    assert {name.rpartition(".")[2] for name in saved} == {"lora_a", "lora_b", "added"}
    shutil.rmtree(base)
    assert compute_loss(tmp_path / "run", rows) == pytest.approx(validate(model, data)["loss"], rel=2e-3)
    assert compute_loss(export_run(tmp_path / "run", tmp_path / "out"), rows) == pytest.approx(
        compute_loss(tmp_path / "run", rows), rel=2e-3
    )
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "mlx_cot_metadata.json",
        "model.safetensors",
        "state.json",
        "vocab",
    ]


def test_frozen_modules_are_unchanged(base_run, tmp_path, capsys):
    run, path = base_run[0], write_jsonl(tmp_path / "a.jsonl", base_run[1])
    flags = ("--model", run, "--steps", 2, "--dtype", "float32", *FAST)
    assert run_train(path, tmp_path / "run", *flags, "--freeze", "backbone,heads.stack") == 0
    before, after = (dict(tree_flatten(cot.load_model(name).parameters())) for name in (run, tmp_path / "run"))
    unchanged = {name for name in before if mx.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if name.startswith(("backbone.", "heads.stack."))}
    assert not unchanged & Checkpoint(tmp_path / "run").read_arrays("model.safetensors").keys()
    assert run_train(path, tmp_path / "other", *flags, "--freeze", "backbon") == 1
    assert "cannot freeze 'backbon'" in capsys.readouterr().err


@pytest.mark.parametrize("name", CASES)
def test_pretrained_model_is_fine_tuned_and_exported_in_its_upstream_format(release, tmp_path, name):
    case, directory = release(name)
    rows = [row | {"speaker": "ada", "speaker_id": 0} for row in case["rows"]]
    path, run = write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run"
    assert (
        run_train(path, run, "--model", directory, "--steps", 3, "--learning-rate", 1e-3, "--dtype", "float32", *FAST)
        == 0
    )
    assert load_metrics(run)[2]["loss"] < load_metrics(run)[0]["loss"]
    assert (Checkpoint(run).directory / "model.safetensors").stat().st_size < 1e6

    out = export_run(run, tmp_path / "out")
    assert compute_loss(out, rows) == pytest.approx(compute_loss(run, rows), rel=1e-5)
    before, after = read_tensors(directory), read_tensors(out)
    assert {key: tensor.dtype for key, tensor in before.items()} == {key: tensor.dtype for key, tensor in after.items()}
    changed = {key for key in before if not mx.array_equal(before[key], after[key])}
    assert changed
    assert all(any(part in key for part in (".layers.", ".depth_ssm.", "speaker_encoder")) for key in changed)
    assert {file.name for file in directory.iterdir()} <= {file.name for file in out.iterdir()}
    if "speaker_table_rows" in (config := json.loads((out / "config.json").read_text())):
        assert config["weights_sha256"] == hashlib.sha256((out / "model.safetensors").read_bytes()).hexdigest()
        assert (config["speaker_table_rows"], config["generator_flags"][-1]) == (13, "13")
        assert mx.array_equal(
            after["speaker_encoder.embedding.weight"][:12], before["speaker_encoder.embedding.weight"]
        )
        assert cot.load_model(out).spec.speakers[12] == "ada"


@pytest.mark.parametrize("name", ["mamba-cot-hybrid", "moss-realtime"])
def test_unchanged_pretrained_model_is_exported_bit_for_bit(release, tmp_path, name):
    case, directory = release(name)
    flags = ("--model", directory, "--lora-rank", 0, "--steps", 1, "--learning-rate", 0, *FAST)
    assert run_train(write_jsonl(tmp_path / "a.jsonl", case["rows"]), tmp_path / "run", *flags) == 0
    before, after = read_tensors(directory), read_tensors(export_run(tmp_path / "run", tmp_path / "out"))
    assert before.keys() == after.keys()
    assert all(mx.array_equal(before[key], after[key]) for key in before)


def test_moss_padding_embeddings_get_no_gradient(release, tmp_path):
    case, directory = release("moss-realtime")
    flags = ("--model", directory, "--lora-rank", 0, "--steps", 1, "--weight-decay", 0, *FAST)
    assert run_train(write_jsonl(tmp_path / "a.jsonl", case["rows"]), tmp_path / "run", *flags) == 0
    before, after = read_tensors(directory), read_tensors(export_run(tmp_path / "run", tmp_path / "out"))
    for key in ("embed_tokens.2.weight", "local_transformer.model.embed_tokens.3.weight"):
        changed = (before[key] != after[key]).any(axis=1)
        assert changed.any()
        assert not changed[1024]


@pytest.mark.parametrize("flags", [(), ("--quantize", 4), ("--quantize", 8, "--gradient-checkpointing")], ids=str)
def test_low_precision_base_trains_resumes_and_generates(release, tmp_path, flags, monkeypatch):
    case, directory = release("mamba-cot-hybrid")
    path, flags = write_jsonl(tmp_path / "a.jsonl", case["rows"]), ("--model", directory, *flags, *FAST)
    assert run_train(path, tmp_path / "uninterrupted", *flags, "--steps", 2) == 0
    assert run_train(path, tmp_path / "resumed", *flags, "--steps", 1) == 0
    assert run_train(path, tmp_path / "resumed", "--resume", "--steps", 2) == 0
    assert_same_losses(tmp_path / "resumed", tmp_path / "uninterrupted")
    assert load_metrics(tmp_path / "uninterrupted")[0]["loss"] == pytest.approx(
        case["expected"]["loss"]["total"], rel=0.03
    )
    model = cot.load_model(tmp_path / "resumed")
    stored_dtype = model.backbone.stack.layers[0].mixer.in_proj.linear.weight.dtype
    assert stored_dtype == (mx.uint32 if "--quantize" in flags else mx.bfloat16)

    data = model.dataset(case["rows"][1:2])
    cpu_loss = validate(model, data)["loss"]
    monkeypatch.setattr("mlx_cot.runtime.device.is_cpu_device", lambda: False)  # selects the GPU code path
    assert validate(model, data)["loss"] == pytest.approx(cpu_loss, rel=0.01)
    with pytest.warns(UserWarning, match="had not stopped"):
        assert cot.Generator(model, compile=False)("Hi.", pace="slow", max_frames=2).codes.shape == (2, 10)


def test_lora_run_rejects_other_base_weights_and_accepts_a_moved_base(release, tmp_path, capsys):
    case, directory = release("moss-realtime")
    base, run = shutil.copytree(directory, tmp_path / "base"), tmp_path / "run"
    path = write_jsonl(tmp_path / "a.jsonl", case["rows"])
    assert run_train(path, run, "--model", base, "--steps", 1, *FAST) == 0
    shutil.rmtree(run / "base")  # as release 0.2 left a run that was fine-tuned from a pretrained model
    tensors = read_tensors(directory)
    tensors["language_model.norm.weight"] += 1e-3
    mx.save_safetensors(str(base / "model.safetensors"), tensors)
    with pytest.raises(ValueError, match=r"base weights mismatch: .*base with fingerprint .*, but .* has"):
        cot.load_model(run)
    with pytest.raises(ValueError, match="base weights mismatch"):
        cot.Trainer(cot.load_model(base).dataset(path), run, model=cot.load_model(base), resume=True)
    shutil.rmtree(base)
    assert run_train(path, run, "--resume", "--steps", 2) == 1
    assert "base weights not found" in capsys.readouterr().err
    export_run(run, tmp_path / "out", "--base", directory)
    assert run_train(path, run, "--resume", "--steps", 2, "--model", directory) == 0
    assert run_train(path, tmp_path / "more", "--model", run, "--steps", 1, *FAST) == 0
    assert Checkpoint(tmp_path / "more").state["model"]["base"]["name"] == str(directory)
    assert run_train(path, tmp_path / "other", "--model", run, "--lora-rank", 4) == 1
    assert "export it first" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::mlx_cot.DataWarning")
@pytest.mark.parametrize("is_quantized", [False, True])
def test_language_model_with_lora_learns_its_new_tokens(tmp_path, is_quantized):
    torch, transformers, utils = map(require_module, ("torch", "transformers", "mlx_lm.utils"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(vocab_size=256, num_hidden_layers=1, head_dim=32, **sizes)
    base = tmp_path / "base"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    if is_quantized:
        model, fields = utils.quantize_model(*utils.load_model(base), group_size=64, bits=8)
        utils.save_model(base := tmp_path / "quantized", model)
        utils.save_config(fields, base / "config.json")
    transformers.PreTrainedTokenizerFast(tokenizer_object=cot.Vocab("bytes").tokenizer.make_backend()).save_pretrained(
        base
    )

    rows, run = make_corpus(4, longest=6), tmp_path / "run"
    lora_flags = () if is_quantized else ("--lora-rank", 4)
    assert (
        run_train(write_jsonl(tmp_path / "a.jsonl", rows), run, "--model", base, *lora_flags, "--steps", 8, *FAST) == 0
    )
    assert load_metrics(run)[-1]["text_loss"] < 0.9 * load_metrics(run)[0]["text_loss"]
    backbone = [name for name in Checkpoint(run).read_arrays("model.safetensors") if name.startswith("backbone")]
    assert {name.rpartition(".")[2] for name in backbone} == {"lora_a", "lora_b", "added"}
    assert compute_loss(export_run(run, tmp_path / "out"), rows) == pytest.approx(compute_loss(run, rows), rel=2e-3)


@pytest.mark.parametrize("backbone", ["transformer", "mamba2"])
def test_dialogue_from_scratch_generates_each_text_in_the_reference_voice(tmp_path, backbone, capsys):
    require_module("mlx_lm")
    rng, rows = np.random.default_rng(0), []
    for voice in rng.integers(32, size=(2, 3, 4)).tolist():
        for text in ("Ebb", "Flood tide"):
            codes = rng.integers(32, size=(len(text), 4)).tolist()
            turn = {"role": "assistant", "text": text, "audio_codes": codes}
            rows.append({"conversations": [turn], "ref_audio_codes": voice})
    layout_flags = ("--layout", "dialogue", "--channels", 4, "--tts-system-prompt", "", "--delay-tokens-len", 2)
    flags = ("--model", "tiny", "--backbone", backbone, "--tokenizer", "bytes", "--steps", 120, "--no-compile")
    assert run_train(write_jsonl(tmp_path / "a.jsonl", rows), tmp_path / "run", *layout_flags, *flags) == 0
    requests = [{"text": row["conversations"][0]["text"], "voice": row["ref_audio_codes"]} for row in rows]
    assert [turn.row() for turn in cot.Generator.load(tmp_path / "run", compile=False)(requests, temperature=0)] == rows
    assert generate.main([str(tmp_path / "run"), "--text", "Ebb", "--emotion", "sad"]) == 1
    assert "takes no emotion" in capsys.readouterr().err


def test_export_does_not_overwrite_a_directory(base_run, tmp_path, capsys):
    assert (
        export.main(
            [str(base_run[0]), "--out", str(write_jsonl(tmp_path / "mine/a.jsonl", make_conversations(1)).parent)]
        )
        == 1
    )
    assert "exists" in capsys.readouterr().err
    assert [path.name for path in tmp_path.rglob("*")] == ["mine", "a.jsonl"]
