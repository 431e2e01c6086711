"""Neural audio codecs: the interface, the registry and one module per pretrained codec. Importing loads no model."""

from mlx_cot.codecs.base import (
    MAX_CODEBOOK_SIZE,
    Codec,
    SoundCodec,
    find_codec,
    register_codec,
    resolve_codec,
    sound_codec,
)
from mlx_cot.codecs.pretrained import PRESETS, PretrainedCodec

__all__ = [
    "MAX_CODEBOOK_SIZE",
    "PRESETS",
    "Codec",
    "PretrainedCodec",
    "SoundCodec",
    "find_codec",
    "register_codec",
    "resolve_codec",
    "sound_codec",
]
