"""Options of `evaluate`."""

from dataclasses import dataclass

from mlx_cot.audio.options import DEFAULT_SPEAKER_MODEL, PrepareOptions
from mlx_cot.options import Options, option


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(Options):
    asr: str = option("openai/whisper-small", "the ASR model: hub name or directory of a multilingual Whisper")
    language: str | None = option(None, "language code of the texts, such as en or zh (default: detected per row)")
    limit: int = option(200, "score a fixed sample of at most this many sentences; 0 for all")
    adherence: bool = option(True, "measure plan adherence, and the correlation with the rows' prosody")
    aligner: str = option(PrepareOptions.aligner, "forced aligner for adherence; the default is English only")
    speaker_model: str | None = option(
        DEFAULT_SPEAKER_MODEL, "for speaker similarity: a hub name, a directory, resemblyzer, or none to skip it"
    )
    audio_directory: str | None = option(None, "write the generated and reference audio to this new directory")
    cache_dir: str | None = option(None, "for rows and results (default: MLX_COT_CACHE, else the user's cache)")
