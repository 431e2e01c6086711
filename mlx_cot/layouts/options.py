"""The options of each dataset."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

from mlx_cot.corpus.schema import MAX_CODE, MAX_LEVELS, MAX_SPEAKER
from mlx_cot.options import Options, option

COT_MODES = ("none", "prose", "tags", "plan", "tags+plan", "full")  # in order of increasing reasoning content
PROSE_MODES = ("prose", "full")
TAG_MODES = ("tags", "tags+plan", "full")
PLAN_MODES = ("plan", "tags+plan", "full")

_UNSTORED_OPTIONS = ("tokenizer", "codec", "cache_dir", "on_error", "inherited")
_MAX_ID = 2**31 - 1
_MAX_WEIGHT = 1e15  # the product of two stays finite in float32


def _make_weight_option(default: float, help: str) -> Any:
    return option(default, help, high=_MAX_WEIGHT)


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(Options):
    """The options of every layout."""

    tokenizer: Any = option(
        None, 'a hub name, a directory or "bytes" (default: EleutherAI/pythia-70m; dialogue: MOSS\'s)'
    )
    codec: Any = option(None, "such as mimi: checks the codes and gives the frame rate (default: the one rows name)")
    max_seq_len: int = option(2048, "the maximum sequence length, in positions", low=1, high=_MAX_ID)
    overlong: Literal["drop", "truncate", "error"] = option("drop", "how to handle a row longer than max_seq_len")
    on_error: Literal["raise", "skip"] = option("raise", "how to handle an invalid row")
    cache_dir: Any = option(None, "the cache directory (default: MLX_COT_CACHE, else the user's cache directory)")
    levels: int | None = option(None, "use only the first N codec levels", low=1, high=MAX_LEVELS)
    extra_columns: Sequence[str] = option((), "your own fields to put in batches: numbers, or vectors of one size")
    text_language: str | None = option(
        None, "normalize texts, and spell out numbers in this language: en, es, or und for none (train: detected)"
    )
    inherited: Any = option(None, "values for options that are not given, as Spec.open passes them", flag=False)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Create options from `keywords`, with `keywords["inherited"]` as defaults.

        The result's `inherited` holds only the values that were used.
        """
        inherited = {name: value for name, value in (keywords.get("inherited") or {}).items() if name not in keywords}
        for name in cls.find_inheritance_conflicts(inherited, keywords):
            inherited.pop(name, None)
        return super().from_keywords({**inherited, **keywords, "inherited": inherited or None})

    @classmethod
    def find_inheritance_conflicts(cls, inherited: Mapping[str, Any], explicit_options: Mapping[str, Any]) -> list[str]:
        """Return the names in `inherited` that conflict with `explicit_options`."""
        return []

    def is_explicit(self, name: str) -> bool:
        """Return whether the user set `name`, an option whose default is None."""
        return getattr(self, name) is not None and name not in (self.inherited or ())

    def with_levels(self, levels: int) -> Self:
        return self if self.levels == levels else replace(self, levels=levels)

    def to_json(self) -> dict[str, Any]:
        """Return the options that a spec stores."""
        values = {
            field.name: getattr(self, field.name) for field in fields(self) if field.name not in _UNSTORED_OPTIONS
        }
        return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}

    def get_unused_keys(self, plan_field: str = "plan") -> list[str]:
        """Return the optional row fields that these options ignore, whose misspellings are no error."""
        unused = ["residual_codes"] if self.levels == 1 else []
        return unused if self.codec is None else [*unused, "codec"]


@dataclass(frozen=True, kw_only=True)
class RowOptions(DatasetOptions):
    """The options of every layout that reads speech rows."""

    default_speaker_id: int | None = option(None, "the speaker of rows that name none, instead of -1", high=MAX_SPEAKER)
    pad_token_id: int | None = option(None, "pad with this id instead of <PAD>", high=_MAX_ID)


@dataclass(frozen=True, kw_only=True)
class SpeechOptions(RowOptions):
    """The options that the flat and frame layouts share."""

    cot_mode: Literal["prose", "tags", "none", "plan", "tags+plan", "full"] | None = option(
        None, "what the think block holds (default: full for frames with plans, else prose)"
    )
    stage: Literal[1, 2, "auto"] | None = option(
        None,
        "which rows think: 1 none, 2 all, auto those with reasoning or a plan (default: in tag modes, tagged ones too)",
    )
    cfg_dropout: float = option(0.0, "the probability of prompt dropout, for classifier-free guidance", high=1)

    @classmethod
    def find_inheritance_conflicts(cls, inherited: Mapping[str, Any], explicit_options: Mapping[str, Any]) -> list[str]:
        dropped = ["min_plan_coverage"]  # it applies only to the corpus that it was set for
        if explicit_options.get("cot_mode") not in (None, "none") and inherited.get("stage") != 2:
            dropped.append("stage")
        if explicit_options.get("stage") == 1 and inherited.get("cot_mode") in PLAN_MODES:
            dropped.append("cot_mode")
        return dropped

    def get_unused_keys(self, plan_field: str = "plan") -> list[str]:
        unused = super().get_unused_keys()
        possible_modes = {self.cot_mode} if self.cot_mode else set(COT_MODES)
        if self.stage == 1:
            possible_modes = set()
        if possible_modes.isdisjoint(PROSE_MODES):
            unused.append("reasoning")
        if possible_modes.isdisjoint(TAG_MODES):
            unused += ["emotion_label", "pace", "pitch"]
        if possible_modes.isdisjoint(PLAN_MODES):
            unused.append(plan_field)
        return unused


@dataclass(frozen=True, kw_only=True)
class FlatOptions(SpeechOptions):
    """The options of `FlatDataset`."""

    cot_mode: Literal["prose", "tags", "none"] | None = option(None, "what the think block holds (default: prose)")
    lambda_r: float = _make_weight_option(0.3, "flat: the think block's weight")
    lambda_s: float = _make_weight_option(1.0, "flat: the weight from <AUDIO> on")
    semantic_weight: float = _make_weight_option(1.0, "flat: a factor for every level_cycle-th speech token")
    level_cycle: int = option(0, "flat: the period of interleaved levels in speech_tokens; 0 for none", high=_MAX_ID)
    eos_weight: float = _make_weight_option(1.0, "flat: a factor for </AUDIO> and <EOS>")


@dataclass(frozen=True, kw_only=True)
class FrameOptions(SpeechOptions):
    """The options of `FrameDataset`."""

    aligned: bool = option(True, "frames: all levels of a frame at one position; otherwise the delay pattern")
    max_frames: int | None = option(0, "frames: drop rows with more frames; 0 for no limit", high=_MAX_ID)
    max_reasoning_tokens: int | None = option(
        512, "frames: truncate the prose, and the tags, to this many tokens", high=_MAX_ID
    )
    reasoning_weight: float = _make_weight_option(0.3, "frames: the weight of prose and of <THINK> and </THINK>")
    tag_weight: float | None = _make_weight_option(1.0, "frames: the weight of tags; None for reasoning_weight")
    plan_weight: float = _make_weight_option(1.0, "frames: the weight of plan tokens")
    audio_continue_weight: float = _make_weight_option(
        0.1, "frames: the loss weight of each frame's continue token; 0 gives it no label"
    )
    plan_field: str = option("plan", "frames: the key that holds a row's plan")
    plan_schedule_mode: Literal["stretch", "pack"] = option("stretch", "frames: how plan words are aligned to frames")
    plan_lookahead: Literal[0, 1] = option(1, "frames: how many positions plan_schedule runs ahead of the codes")
    plan_frame_rate: float | None = option(None, "frames: frames per second, for dur_s", low=1e-3, high=1000)
    min_plan_coverage: float = option(0.0, "frames: the minimum fraction of rows with a plan", high=1)


@dataclass(frozen=True, kw_only=True)
class RealtimeOptions(Options):
    """The options of the MOSS-TTS-Realtime grid format."""

    audio_pad_token: str = option("<|audio_pad|>", "dialogue: the text token on the reference voice's rows")
    text_pad_token: str = option("<|text_pad|>", "dialogue: the text token after a turn's text has ended")
    tts_system_prompt: str | None = option(None, "dialogue: the system block, as markup (default: the model's own)")
    channels: int = option(16, "dialogue: codebooks in a row", low=1, high=MAX_LEVELS)
    audio_channel_pad: int = option(1024, "dialogue: the padding code; real codes lie below it", low=1, high=MAX_CODE)
    audio_bos_token: int = option(1025, "dialogue: the code before a turn's first frame", low=1, high=MAX_CODE)
    audio_eos_token: int = option(1026, "dialogue: the code after a turn's last frame", low=1, high=MAX_CODE)
    delay_tokens_len: int = option(12, "dialogue: how many tokens the text runs ahead", low=1, high=_MAX_ID)


@dataclass(frozen=True, kw_only=True)
class DialogueOptions(RealtimeOptions, DatasetOptions):
    """The options of `DialogueDataset`. `levels` is an alias of `channels`."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        keywords = dict(keywords)
        levels = keywords.pop("levels", None)
        if levels is not None and keywords.setdefault("channels", levels) != levels:
            raise ValueError(f"levels={levels} and channels={keywords['channels']} are aliases: set only one")
        return super().from_keywords(keywords)

    def with_levels(self, levels: int) -> Self:
        return self if self.channels == levels else replace(self, channels=levels)

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in super().to_json().items() if name != "levels"}
