"""The pretrained families, against the upstream code's outputs for tiny random checkpoints in their formats."""

import json
import os
import shutil

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx.utils import tree_flatten
from releases import CASES, MAMBA_CASES, load_checkpoint_tool
from support import require_shared

import mlx_cot as cot
from mlx_cot.models.mamba_cot import PAUSE_CODES
from mlx_cot.models.weights import fetch_weights, read_tensors
from mlx_cot.training import cross_entropy, validate

GREEDY_OPTIONS = {"temperature": 0, "repetition_penalty": 1, "guards": False}


def assert_close(actual, expected, tolerance):
    assert np.abs(np.array(actual) - expected).max() <= tolerance * np.abs(expected).max()


def sum_losses(losses):
    return sum(loss.mean() for loss in losses.values())


def get_target_codes(batch):
    return batch["codes"][:, 1:] if "codes" in batch else batch["labels"][:, 1:, 1:]


@pytest.mark.parametrize("name", CASES)
def test_batches_losses_states_and_logits_match_upstream(release, name):
    case, directory = release(name)
    expected, tolerance = case["expected"], case["tolerance"]["relative"]
    model = cot.load_model(directory)
    data = model.dataset(case["rows"])
    batch = data.collate(range(len(data)))
    for key, value in case["batch"].items():
        np.testing.assert_allclose(batch[key], value, err_msg=key)

    batches = [batch, *(data.collate([row]) for row in range(len(data)))]
    for row_batch, loss in zip(batches, [expected["loss"], *expected["row_losses"]], strict=True):
        for losses in (model.losses(row_batch), model.losses(model.prepare_batch(row_batch))):
            assert_close(sum_losses(losses), loss["total"], tolerance)
            for part in loss.keys() & losses.keys():
                assert_close(losses[part].mean(), loss[part], tolerance)
    assert_close(validate(model, data)["loss"], expected["loss"]["total"], tolerance)

    hidden, codes = model(batch), get_target_codes(batch)
    logits = model.heads(hidden[:, :-1], codes)
    means = [cross_entropy(logits[level], codes[..., level]).mean() for level in range(len(logits))]
    assert_close(means, expected["loss"]["levels"], tolerance)
    for point in expected["hidden"]:
        assert_close(hidden[point["row"], point["position"], :8], point["values"], tolerance)
    for point in expected.get("text_logits", []) + expected["code_logits"]:
        index = point["row"], point["position"]
        actual = np.array(
            logits[point["level"]][index] if "level" in point else model.compute_text_logits(hidden[index])
        )
        assert actual.argmax() == point["ids"][0]
        assert_close(actual[point["ids"]], point["values"], tolerance)


@pytest.mark.parametrize("name", CASES)
def test_gradient_norms_match_upstream(release, name):
    case, directory = release(name)
    model = cot.load_model(directory)
    batch = model.prepare_batch(model.dataset(case["rows"]).collate(range(len(case["rows"]))))
    _, gradients = nn.value_and_grad(model, lambda: sum_losses(model.losses(batch)))()
    upstream_gradients = model.to_upstream_tensors(dict(tree_flatten(gradients)), read_tensors(directory))
    for key, norm in case["expected"]["grad_norms"].items():
        assert np.linalg.norm(upstream_gradients[key]) == pytest.approx(norm, case["tolerance"]["grad_norms"])


@pytest.mark.filterwarnings("ignore:the model had not stopped")
@pytest.mark.parametrize("name", MAMBA_CASES)
def test_mamba_cot_greedy_frames_match_upstream(release, name, monkeypatch):
    case, directory = release(name)
    greedy, row = case["greedy"], case["greedy"]["row"]
    monkeypatch.setattr("mlx_cot.models.utterance.build_plan_schedule", lambda *_: greedy["frame_words"])
    conditioning = {"emotion": row["emotion_label"], "pace": row["pace"], "pitch": row["pitch"], "plan": row["plan"]}
    generator = cot.Generator.load(directory, compile=False)
    speech = generator(row["prompt"], speaker=greedy["speaker_id"], max_frames=8, **conditioning, **GREEDY_OPTIONS)
    assert speech.codes.tolist() == case["expected"]["greedy"]["frames"]
    input_ids = generator.model.dataset([speech.row()])[0]["input_ids"].tolist()
    assert input_ids[: len(greedy["input_ids"])] == greedy["input_ids"]


@pytest.mark.filterwarnings("ignore:the model had not stopped")
def test_moss_greedy_frames_match_upstream(release):
    case, directory = release("moss-realtime")
    row = case["rows"][case["greedy"]["row"]]
    generator = cot.Generator.load(directory, compile=False)
    speech = generator(row["conversations"][0]["text"], voice=row["ref_audio_codes"], max_frames=8, **GREEDY_OPTIONS)
    assert speech.codes.tolist() == case["expected"]["greedy"]["frames"]


def copy_with_edit(directory, copy, file, change):
    shutil.copytree(directory, copy)
    (copy / file).write_text(json.dumps(change(json.loads((copy / file).read_text()))))
    return copy


def test_recipe_follows_upstream_training_arguments(release, tmp_path):
    case, directory = release("mamba-cot-pure")
    stage_2 = {"pause_exit_weight": 3.0, "reasoning_weight": 1.0, "plan_tier": "tags+plan"}
    model = cot.load_model(
        copy_with_edit(directory, tmp_path / "2", "training_args.json", lambda arguments: arguments | stage_2)
    )
    row = case["rows"][0]
    row = row | {"speech_tokens": [*PAUSE_CODES[:2], 7, PAUSE_CODES[2], *row["speech_tokens"][4:]]}
    data = model.dataset([row])
    assert (data.options.cot_mode, data.options.reasoning_weight, data.codec.name) == ("tags+plan", 1, "fish")
    assert model.dataset([row], cot_mode="full").options.cot_mode == "full"

    batch = data.collate([0])
    codes = get_target_codes(batch)
    weights = np.ones(codes.shape[:2])
    weights[0, np.flatnonzero(np.array(codes[0, :, 0]) >= 0)[[2, 4]]] = 3
    logits = model.heads(model(batch)[:, :-1], codes)
    means = [cross_entropy(logits[k], codes[..., k], None if k else mx.array(weights)).mean().item() for k in range(10)]
    assert model.losses(batch)["codes"].mean().item() == pytest.approx(np.dot(means, case["level_weights"]), 1e-5)

    options = cot.Trainer(data, tmp_path / "run", model=model, lora_rank=0).options
    assert (options.learning_rate, options.backbone_learning_rate) == (5e-5, 1e-5)
    assert (options.adam_epsilon, options.weight_decay, options.plan_dropout) == (1e-5, 0, 0.3)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mamba-cot-pure", lambda t: t.pop("backbone.backbone.layers.3.mixer.D"), "layers.3.mixer.D"),
        ("mamba-cot-pure", lambda t: t.pop("backbone.backbone.embedding.level_embeds.4.weight"), "level_embeds"),
        ("mamba-cot-pure", lambda t: t.pop("backbone.lm_head.weight"), "'backbone.lm_head.weight'"),
        ("mamba-cot-pure", lambda t: t.update({"mtp.weight": mx.zeros(2)}), "'mtp.weight'"),
        (
            "moss-realtime",
            lambda t: t.update({"language_model.norm.weight": mx.zeros(2)}),
            "language_model.norm.weight",
        ),
    ],
)
def test_loading_is_strict(release, tmp_path, name, change, message):
    directory = shutil.copytree(release(name)[1], tmp_path / "copy")
    tensors = read_tensors(release(name)[1])
    change(tensors)
    mx.save_safetensors(str(directory / "model.safetensors"), tensors)
    with pytest.raises(ValueError, match=message):
        cot.load_model(directory)


def test_truncated_file_and_unsupported_arguments_raise(release, tmp_path):
    directory = release("mamba-cot-pure")[1]
    other = copy_with_edit(
        directory, tmp_path / "other", "training_args.json", lambda fields: fields | {"depth_cond": "add"}
    )
    with pytest.raises(ValueError, match="depth_cond='add'"):
        cot.load_model(other)
    cut = shutil.copytree(directory, tmp_path / "cut")
    os.truncate(cut / "model.safetensors", 5_000_000)
    with pytest.raises(ValueError, match=r"cannot read .*model\.safetensors"):
        cot.load_model(cut, lazy=True)


def test_hub_subdirectory_fetches_only_that_directory(release, tmp_path, monkeypatch):
    shutil.copytree(release("mamba-cot-pure")[1], tmp_path / "v2" / "pure")
    calls = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **keywords: calls.append((name, keywords)) or tmp_path
    )
    assert cot.load_model("owner/model/v2/pure", lazy=True).base.name == "owner/model/v2/pure"
    assert {name for name, _ in calls} == {"owner/model"}
    assert all(pattern.startswith("v2/pure/") for _, keywords in calls for pattern in keywords["allow_patterns"])


def test_loading_holds_one_copy_of_weights(release):
    directory = release("mamba-cot-pure")[1]
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model = cot.load_model(directory)
    weight_bytes = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert mx.get_peak_memory() - before < 1.15 * weight_bytes


@pytest.mark.parametrize("name", CASES)
def test_full_size_keys_round_trip_without_allocation(release, tmp_path, name):
    real = json.loads(require_shared("data/checkpoints/real_keys.json").read_bytes())["models"][name]
    expand = load_checkpoint_tool()["expand"]
    tensors = {key: mx.zeros(shape) for pattern, shape in real["tensors"].items() for key in expand(pattern)}

    def make_full_size_config(config):
        if "language_config" not in config:
            return config | {"base_model": "EleutherAI/pythia-1.4b"}
        sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
        language = sizes | {"head_dim": 128, "num_hidden_layers": 28, "vocab_size": 151_936}
        return config | {"language_config": language, "local_config": {}}

    tiny = release(name)[1]
    family = type(cot.load_model(tiny, lazy=True))
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model = family.read_upstream(copy_with_edit(tiny, tmp_path / "real", "config.json", make_full_size_config), tensors)
    upstream_tensors = model.to_upstream_tensors(dict(tree_flatten(model.parameters())), tensors)
    assert {key: upstream_tensors[key].shape for key in upstream_tensors} == {
        k: tensors[k].shape for k in tensors.keys() - family.unused_keys
    }
    assert (len(tensors), sum(tensor.size for tensor in tensors.values())) == (real["n_tensors"], real["n_params"])
    assert mx.get_peak_memory() - before < 10e6


@pytest.mark.parametrize("name", ["maxpicy/mamba-cot-tts/two_stage_v2/pure_c3", "OpenMOSS-Team/MOSS-TTS-Realtime"])
def test_real_weights_generate_plausible_speech(name):
    """Downloads gigabytes, so it needs MLX_COT_TEST_ALL. It is skipped if the hub does not serve the weights."""
    if not os.environ.get("MLX_COT_TEST_ALL"):
        pytest.skip("set MLX_COT_TEST_ALL=1 to download the real weights")
    try:
        fetch_weights(name)
    except (ValueError, OSError) as error:
        pytest.skip(str(error))
    generator = cot.Generator.load(name, dtype="bfloat16")
    speech = generator("The kettle is on, so come in and sit down.")
    assert speech.problem is None
    assert 1 < len(speech.codes) / speech.codec.frame_rate < 8
    losses = validate(generator.model, generator.model.dataset([speech.row()]))
    uniform_loss = np.log(1024) * (10 if "text_loss" in losses else 1)
    assert losses["codes_loss"] < 0.8 * uniform_loss
