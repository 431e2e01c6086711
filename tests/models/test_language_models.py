import json

import mlx.core as mx
import numpy as np
import pytest
from support import require_download, require_module

from mlx_cot.models.language_models import get_tokenizer_name, load_language_model, read_language_model_config
from mlx_cot.nn.backbone import Backbone

COMMON_CONFIG = {"vocab_size": 40, "hidden_size": 64, "num_hidden_layers": 2, "initializer_range": 0.2}
ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 128, "head_dim": 16}
MAMBA = {"num_heads": 8, "head_dim": 16, "state_size": 32, "n_groups": 1, "tie_word_embeddings": True}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 50.0}
LLAMA_3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
TOKEN_IDS = [3 + 7 * position % 30 for position in range(150)]


def save_random_model(directory, family, options):
    torch, transformers, _ = map(require_module, ("torch", "transformers", "mlx_lm"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **COMMON_CONFIG, **options)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    return directory


def compute_backbone_logits(directory, known_token_count, ids):
    backbone = Backbone(
        json.loads(json.dumps(read_language_model_config(directory, known_token_count + 100), allow_nan=False))
    )
    load_language_model(backbone, directory, known_token_count)
    return backbone.text_head.as_linear(backbone(backbone.embed(mx.array([ids]))))


def compute_log_probabilities(logits, known_token_count):
    return logits[..., :known_token_count] - mx.logsumexp(logits[..., :known_token_count], axis=-1, keepdims=True)


def assert_matches_transformers(directory, known_token_count, ids, tolerance):
    """Assert that the known tokens' log probabilities match transformers'. Return the backbone's full logits."""
    torch, transformers = require_module("torch"), require_module("transformers")
    upstream_model = transformers.AutoModelForCausalLM.from_pretrained(
        directory, dtype=torch.float32, attn_implementation="eager"
    )
    with torch.no_grad():
        expected = upstream_model(torch.tensor([ids])).logits[..., :known_token_count].log_softmax(-1).numpy()
    logits = compute_backbone_logits(directory, known_token_count, ids)
    assert logits.shape[-1] == known_token_count + 100
    np.testing.assert_allclose(compute_log_probabilities(logits, known_token_count), expected, atol=tolerance)
    return logits


def test_pythia_matches_transformers_and_new_tokens_have_low_probability():
    require_module("mlx_lm")
    directory = require_download("EleutherAI/pythia-70m", "config.json", "model.safetensors")
    logits = assert_matches_transformers(
        directory, 50277, [510, 3158, 8516, 30013, 27287, 689, 253, 22658, 4370], tolerance=0.02
    )
    assert mx.softmax(logits, axis=-1)[..., 50277:].sum(axis=-1).max() < 0.01
    assert logits.max() < 100  # bfloat16 has about three significant digits


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", ATTENTION | {"rope_theta": 50.0}),
        ("llama", ATTENTION | {"rope_parameters": LLAMA_3, "attention_bias": True}),
        ("llama", ATTENTION | {"rope_parameters": YARN | {"attention_factor": 1.7}}),
        ("llama", ATTENTION | {"rope_parameters": YARN | {"mscale": 3.0}}),
        ("qwen2", ATTENTION | {"rope_parameters": YARN | {"mscale": 3.0, "mscale_all_dim": 0.5}}),
        ("qwen3", ATTENTION | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90.0}}),
        ("qwen3", ATTENTION | {"tie_word_embeddings": True}),
        ("mamba2", MAMBA),
        ("mamba2", MAMBA | {"n_groups": 4, "layer_norm_epsilon": 0.1, "time_step_limit": (0.02, 0.5)}),
    ],
)
def test_other_families_match_transformers(family, options, tmp_path):
    assert_matches_transformers(save_random_model(tmp_path, family, options), 36, TOKEN_IDS, tolerance=2e-3)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("gpt2", {"n_head": 2}, "model_type='gpt2'"),
        ("llama", ATTENTION | {"hidden_act": "gelu"}, "the activation gelu"),
        ("llama", ATTENTION | {"rope_parameters": YARN | {"truncate": False}}, "YaRN without truncation"),
        ("llama", ATTENTION | {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ("qwen2", ATTENTION | {"use_sliding_window": True, "max_window_layers": 1}, "sliding-window"),
        ("qwen3", ATTENTION | {"attention_bias": True}, "do not match its config"),
    ],
)
def test_unsupported_config_is_rejected(family, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        compute_backbone_logits(save_random_model(tmp_path, family, options), 36, TOKEN_IDS)


def test_quantized_model_matches_mlx_lm(tmp_path):
    utils = require_module("mlx_lm.utils")
    upstream_model, config = utils.load_model(save_random_model(tmp_path / "float", "qwen3", ATTENTION))
    upstream_model, config = utils.quantize_model(upstream_model, config, group_size=32, bits=4)
    utils.save_model(tmp_path / "quantized", upstream_model)
    utils.save_config(config, tmp_path / "quantized" / "config.json")
    logits = compute_backbone_logits(tmp_path / "quantized", 36, TOKEN_IDS[:20])
    np.testing.assert_allclose(
        compute_log_probabilities(logits, 36),
        compute_log_probabilities(upstream_model(mx.array([TOKEN_IDS[:20]])), 36),
        atol=2e-3,
    )


def test_state_spaces_format_matches_transformers_format(tmp_path):
    torch = require_module("torch")
    reference_directory = save_random_model(tmp_path / "reference", "mamba2", MAMBA | {"n_groups": 2})
    weights = require_module("safetensors.torch").load_file(reference_directory / "model.safetensors")
    weights = {key.replace("embeddings", "embedding"): tensor for key, tensor in weights.items()}
    weights["lm_head.weight"] = weights["backbone.embedding.weight"]
    torch.save(weights, tmp_path / "pytorch_model.bin")
    mixer = {"layer": "Mamba2", "d_state": 32, "headdim": 16, "ngroups": 2}
    config = {"d_model": 64, "d_intermediate": 0, "n_layer": 2, "vocab_size": 37, "ssm_cfg": mixer}
    (tmp_path / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(
        compute_backbone_logits(tmp_path, 36, TOKEN_IDS)[..., :36],
        compute_backbone_logits(reference_directory, 36, TOKEN_IDS)[..., :36],
        atol=1e-5,
    )
    assert get_tokenizer_name(str(tmp_path)) == "EleutherAI/pythia-70m"
    (tmp_path / "config.json").write_text(json.dumps(config | {"ssm_cfg": mixer | {"norm_before_gate": True}}))
    with pytest.raises(ValueError, match="norm_before_gate"):
        compute_backbone_logits(tmp_path, 36, TOKEN_IDS)
