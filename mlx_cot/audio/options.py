"""The options of `prepare`."""

from dataclasses import dataclass
from typing import Any, Literal

from mlx_cot.codecs import PretrainedCodec, SoundCodec, sound_codec
from mlx_cot.options import Options, option

DEFAULT_SPEAKER_MODEL = "speechbrain/spkrec-ecapa-voxceleb"
DEFAULT_CODECS = {"frames": "mimi", "flat": "mimi", "dialogue": "moss"}


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(Options):
    layout: Literal["frames", "flat", "dialogue"] = option("frames", "the row format; frames and flat use the same one")
    codec: Any = option(None, "mimi, fish, moss or a registered codec (default: moss for dialogue, else mimi)")
    codec_weights: str | None = option(None, "a built-in codec's weights, by directory or hub name")
    levels: int | None = option(None, "the number of RVQ codebooks to write (default: set by the codec)", low=1)
    plan: bool = option(True, "run forced alignment, to verify transcripts and write per-word plans")
    aligner: str = option(
        "facebook/wav2vec2-base-960h",
        "a wav2vec2 CTC model, by hub name or directory; set --language for a custom one",
    )
    language: str | None = option(
        None, "the language code, such as es, where the manifest has none (default: detected)"
    )
    max_mismatch: float = option(12.0, "run ASR when a word's CTC mismatch (log likelihood ratio) exceeds this")
    asr: str | None = option(
        "openai/whisper-small", "the Whisper model for ASR, segmentation and fallback alignment, or none"
    )
    vad: bool = option(True, "run voice activity detection (VAD), and skip music and noise")
    keep_unconfirmed: bool = option(False, "write rows with an unconfirmed transcript without waiting for a review")
    columns: str | None = option(
        None, "a manifest's columns: in order, as audio,speaker,text; or by their names, as text=words,speaker=reader"
    )
    speaker: str | None = option(None, "the speaker of every recording for which no manifest names one")
    speaker_model: str | None = option(
        DEFAULT_SPEAKER_MODEL, "the model that detects several people under one speaker's name; resemblyzer; or none"
    )
    bins: str | None = option(None, "an earlier run's .bins.json file: its speakers keep their ids and bin edges")
    max_seconds: float = option(30.0, "segment longer recordings into sentences", low=1, high=1200)
    trim: bool = option(True, "trim leading and trailing silence")
    reasoning: bool = option(
        False, "describe each recording's delivery in prose, for the cot_mode values that use prose"
    )
    overwrite: bool = option(False, "replace the output if it exists")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reasoning and not self.writes_plans:
            raise ValueError("layout='dialogue' has no reasoning field: omit --reasoning")

    @property
    def writes_plans(self) -> bool:
        """Whether the layout's rows have fields for a plan and for reasoning."""
        return self.layout != "dialogue"

    def resolve_codec(self) -> tuple[SoundCodec, int]:
        """Return the codec and the number of RVQ levels to write."""
        codec = sound_codec(self.codec or DEFAULT_CODECS[self.layout])
        if self.codec_weights:
            if not isinstance(codec, PretrainedCodec):
                raise ValueError(f"codec_weights is for the built-in codecs; {codec.name!r} loads its own")
            codec = codec.with_weights(self.codec_weights)
        levels = self.levels or codec.default_levels
        if levels > codec.levels:
            raise ValueError(f"levels must be from 1 to {codec.levels} for the codec {codec.name!r}, got {levels}")
        return codec, levels
