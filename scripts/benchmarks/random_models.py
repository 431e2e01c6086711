"""Pretrained models and the MOSS codec at their real shapes, with random weights."""

import json
import runpy

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

QWEN3 = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 8}
QWEN3 |= {"head_dim": 128, "num_hidden_layers": 28, "vocab_size": 151_936}


def write_model(shared_directory, output_directory, name):
    tool = runpy.run_path(str(shared_directory / "make_checkpoint.py"))
    cases = shared_directory / "data/checkpoints"
    tool["make_checkpoint"](json.loads((cases / f"{name}.json").read_bytes()), output_directory)
    config = json.loads((output_directory / "config.json").read_bytes())
    if "language_config" in config:
        config |= {"language_config": QWEN3, "local_config": {}}
    (output_directory / "config.json").write_text(json.dumps(config))

    shapes = json.loads((cases / "real_keys.json").read_bytes())["models"][name]["tensors"]
    rng, tensors = np.random.default_rng(0), {}
    for pattern, shape in shapes.items():
        values = (mx.array(rng.random(shape, np.float32) - 0.5) * 0.04 + (len(shape) == 1)).astype(mx.bfloat16)
        mx.eval(values)
        tensors |= dict.fromkeys(tool["expand"](pattern), values)
    mx.save_safetensors(str(output_directory / "model.safetensors"), tensors)


def make_codec_config():
    """Return the layer sizes of OpenMOSS-Team/MOSS-Audio-Tokenizer."""

    def make_patch(size):
        return {"module_type": "PatchedPretransform", "patch_size": size}

    def make_transformer(input_width, output_width, width=768, layer_count=12):
        config = {"module_type": "Transformer", "input_dimension": input_width, "output_dimension": output_width}
        config |= {"d_model": width, "dim_feedforward": 4 * width, "num_heads": width // 64, "num_layers": layer_count}
        config |= {"causal": True, "conv_layout": True, "layer_scale": 0.01}
        return config | {"positional_embedding": "rope", "max_period": 10_000}

    encoder, decoder = [], []
    for patch_size, input_width, output_width, *size in [
        (240, 240, 384),
        (2, 768, 384),
        (2, 768, 640),
        (2, 1280, 768, 1280, 32),
    ]:
        encoder += [make_patch(patch_size), make_transformer(input_width, output_width, *size)]
        decoder[:0] = [make_transformer(output_width, input_width, *size), make_patch(patch_size)]
    quantizer = {"input_dim": 768, "rvq_dim": 512, "num_quantizers": 32, "codebook_size": 1024, "codebook_dim": 8}
    config = {"sampling_rate": 24_000, "downsample_rate": 1920, "causal_transformer_context_duration": 10}
    return config | {"encoder_kwargs": encoder, "decoder_kwargs": decoder, "quantizer_kwargs": quantizer}


def write_codec(output_directory):
    from mlx_audio.codec.models.moss_audio_tokenizer import moss_audio_tokenizer as port

    config = make_codec_config()
    model = port.MossAudioTokenizer(port.AudioTokenizerConfig.from_dict(config))
    rng, matrices, tensors = np.random.default_rng(0), {}, {}
    for name, array in tree_flatten(model.parameters()):
        if name.endswith(("weight", "original1")) and array.ndim > 1:
            if array.shape not in matrices:
                matrices[array.shape] = mx.array(0.04 * (rng.random(array.shape, np.float32) - 0.5))
            array = matrices[array.shape]
        tensors[name] = array
    output_directory.mkdir(parents=True)
    mx.save_safetensors(str(output_directory / "model.safetensors"), tensors)
    (output_directory / "config.json").write_text(json.dumps(config))
