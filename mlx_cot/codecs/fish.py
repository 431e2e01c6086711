"""Fish Audio's S1 codec. It depends on internals of mlx-audio's port, which tests/codecs/test_fish.py checks."""

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlx_cot.codecs.base import StreamDecoder
from mlx_cot.codecs.streaming import OverlapStage, StreamingStage, run_in_chunks
from mlx_cot.errors import import_extra
from mlx_cot.runtime.torch_file import read_torch_file

FILES = [["codec.safetensors"], ["codec.pth"], ["pytorch_model.safetensors"], ["model.safetensors"]]
FRAME_SAMPLES = 2048
FRAME_STEPS = 4  # of the encoder's transformer
CHUNK_FRAMES = 32

# The receptive fields of the convolutions before and after the encoder's transformer are 3.2 and 9.5 frames.
EARLY_OVERLAP_FRAMES = 4
LATE_OVERLAP_FRAMES = 10

# Arrays that the model computes itself: kernels from their weight norm, and the table of rotary positions.
_DERIVED_WEIGHT_NAME = re.compile(r".*\.(conv\.conv\.(weight|bias)|freqs_cis)")


class FishNetwork:
    """Chunked encoding and decoding with the weights in `files`."""

    def __init__(self, files: list[Path]) -> None:
        self.model = import_extra("mlx_audio.codec.models.fish_s1_dac", "audio").build_ae()
        _load_weights_strictly(self.model, _read_weights(files[0]))
        _replace_convolutions(self.model)
        self.model.fold_weight_norm()
        mx.eval(self.model.parameters())
        self._lock = threading.Lock()

    def encode(self, samples: np.ndarray, levels: int) -> np.ndarray:
        quantizer = self.model.quantizer
        *first_blocks, last_block, activation, projection = self.model.encoder.block
        *last_convolutions, transformer = last_block.block
        early = [*first_blocks, *last_convolutions]
        late = [activation, projection, *(layer for block in quantizer.downsample for layer in block)]
        stages: list[StreamingStage] = [
            OverlapStage(
                early, inputs=EARLY_OVERLAP_FRAMES * FRAME_SAMPLES, outputs=EARLY_OVERLAP_FRAMES * FRAME_STEPS
            ),
            transformer.step,
            OverlapStage(late, inputs=LATE_OVERLAP_FRAMES * FRAME_STEPS, outputs=LATE_OVERLAP_FRAMES),
            quantizer.pre_module.step,
            partial(_quantize_latents, quantizer),
        ]
        padded_samples = np.pad(samples, (0, -len(samples) % FRAME_SAMPLES))
        with self._lock_streaming_state():
            codes = run_in_chunks(stages, padded_samples[None], CHUNK_FRAMES * FRAME_SAMPLES)
        return codes[:levels].T.astype(np.int32)

    def decode(self, codes: np.ndarray) -> np.ndarray:
        with self._lock_streaming_state():
            return run_in_chunks([self.model.streaming_step], codes.T, CHUNK_FRAMES)[0]

    def create_stream_decoder(self) -> StreamDecoder:
        with self._lock:
            model = copy.deepcopy(self.model)  # it holds the streaming state; the copy shares the weights' buffers
        return lambda codes: run_in_chunks([model.streaming_step], codes.T, CHUNK_FRAMES)[0]

    @contextmanager
    def _lock_streaming_state(self) -> Iterator[None]:
        """Serialize access to the streaming state, which the model holds, and reset it on exit."""
        with self._lock:
            try:
                yield
            finally:
                self.model.reset_streaming_state()


class _DilatedConv1d(nn.Module):
    """An unpadded, dilated convolution of (batch, channels, time), as one matrix product for each tap."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.weight = convolution.weight  # (outputs, inputs, taps)
        self.bias = convolution.bias
        self.dilation = convolution.dilation

    def __call__(self, x: mx.array) -> mx.array:
        taps = self.weight.shape[-1]
        length = x.shape[-1] - (taps - 1) * self.dilation
        y = self.bias[:, None]
        for tap in range(taps):
            start = tap * self.dilation
            y = y + self.weight[..., tap] @ x[..., start : start + length]
        return y


class _TransposedConv1d(nn.Module):
    """A transposed convolution of (batch, channels, time) whose kernel is two strides long, as one matrix product."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.weight = convolution.weight  # (inputs, outputs, taps)
        self.bias = convolution.bias

    def __call__(self, x: mx.array) -> mx.array:
        batch, inputs, steps = x.shape
        outputs = len(self.bias)
        products = x.swapaxes(1, 2) @ self.weight.reshape(inputs, -1)
        halves = products.reshape(batch, steps, outputs, 2, -1).transpose(3, 0, 2, 1, 4)
        current = mx.pad(halves[0], [(0, 0), (0, 0), (0, 1), (0, 0)])
        delayed = mx.pad(halves[1], [(0, 0), (0, 0), (1, 0), (0, 0)])
        return (current + delayed).reshape(batch, outputs, -1) + self.bias[:, None]


def _replace_convolutions(model: Any) -> None:
    """On the CPU, MLX's own dilated and transposed convolutions are many times slower than these."""
    port = import_extra("mlx_audio.codec.models.fish_s1_dac.fish_s1_dac", "audio")
    for module in model.modules():
        if isinstance(module, port.CausalConvNet) and module.conv.dilation > 1:
            module.conv = _DilatedConv1d(module.conv)
        elif isinstance(module, port.CausalTransConvNet) and module.kernel_size == 2 * module.stride:
            module.conv = _TransposedConv1d(module.conv)


def _quantize_latents(quantizer: Any, latents: mx.array) -> mx.array:
    semantic, first_codes, *_ = quantizer.semantic_quantizer(latents)
    _, other_codes, *_ = quantizer.quantizer(latents - semantic)
    return mx.concatenate([first_codes, other_codes], axis=1)


def _read_weights(file: Path) -> dict[str, mx.array]:
    stored: Any = read_torch_file(file) if file.suffix == ".pth" else mx.load(str(file))
    stored = stored.get("state_dict", stored)
    prefix = "generator."  # a checkpoint from training also holds the discriminator
    generator = {name.removeprefix(prefix): value for name, value in stored.items() if name.startswith(prefix)}
    return generator or stored


def _load_weights_strictly(model: Any, stored: dict[str, mx.array]) -> None:
    """Load `stored`, rejecting missing or extra weights. mlx-audio's loader leaves a missing weight random."""
    weights = {name: value.astype(mx.float32) for name, value in model.sanitize(stored).items()}
    parameters: Any = tree_flatten(model.parameters())
    computed = {name: value for name, value in parameters if _DERIVED_WEIGHT_NAME.fullmatch(name)}
    model.load_weights(list((computed | weights).items()), strict=True)
