"""The user's sampling options."""

from dataclasses import dataclass

from mlx_cot.options import Options, option


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(Options):
    """An option that is None takes the stated default, unless the model has its own."""

    temperature: float | None = option(None, "sampling temperature; 0 is greedy decoding (default: 0.7)")
    top_k: int | None = option(None, "sample from this many most probable classes; 0 for all (default: 64)")
    top_p: float | None = option(None, "cumulative probability for nucleus sampling (default: 0.8)", high=1)
    repetition_penalty: float | None = option(None, "penalty on recent codes; 1 disables it (default: 1.1)", low=1)
    guidance: float | None = option(None, "classifier-free guidance scale; 1 disables it (default: 1)")
    stop_threshold: float | None = option(None, "stop when the stop probability exceeds this (default: 0.5)", high=1)
    max_frames: int | None = option(None, "frame limit per text chunk (default: from the text's length)", low=1)
    guards: bool = option(True, "break loops and long pauses, and resample a pretrained model's repeated codes")
    attempts: int = option(3, "maximum attempts for speech that is truncated or implausibly short", low=1)
    batch_size: int = option(16, "text chunks per batch", low=1)
    seed: int = option(0, "random seed; the same seed and text give the same speech", high=2**32 - 1)
