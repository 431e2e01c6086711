"""Prompts for generating with MOSS-TTS-Realtime. Each is a prefix of the training grid of its conversation."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlx_cot.corpus.dialogue_schema import ASSISTANT, USER, read_frames, read_role, read_text
from mlx_cot.corpus.schema import to_json_value
from mlx_cot.errors import DataError, format_value
from mlx_cot.layouts.dialogue_format import VOICE_PROMPT, DialogueFormat
from mlx_cot.layouts.options import RealtimeOptions

_CODEC_LEVELS = 32  # as the model's codec writes them


class Prompt(NamedTuple):
    """A generation prompt. After `pad_prompts`, each array has a leading batch axis."""

    input_ids: mx.array  # n x (1 + channels), ending with the audio BOS row
    attention_mask: mx.array  # n
    pending_text: mx.array  # the remaining text tokens, one per step, then at least one text pad


class RealtimeProcessor:
    """Builds (positions, 1 + channels) prompts for MOSS-TTS-Realtime inference.

    Codes may be lists, NumPy arrays or MLX arrays. A method's `time_axis` (0 or 1) is the frame axis of its codes; if
    omitted, it is inferred when exactly one axis has `channels` or 32 entries. `tokenizer` is as in `DialogueFormat`,
    and the other arguments are the fields of `RealtimeOptions`.

    >>> processor = RealtimeProcessor("bytes")
    >>> prompt = processor.make_prompt([{"role": "assistant", "text": "Hi"}])
    >>> prompt.input_ids[-1, :3].tolist()
    [105, 1025, 1024]
    """

    def __init__(
        self,
        tokenizer: Any = None,
        audio_pad_token: str = RealtimeOptions.audio_pad_token,
        text_pad_token: str = RealtimeOptions.text_pad_token,
        tts_system_prompt: str | None = None,
        channels: int = RealtimeOptions.channels,
        audio_channel_pad: int = RealtimeOptions.audio_channel_pad,
        audio_bos_token: int = RealtimeOptions.audio_bos_token,
        audio_eos_token: int = RealtimeOptions.audio_eos_token,
        delay_tokens_len: int = RealtimeOptions.delay_tokens_len,
    ) -> None:
        self.options = RealtimeOptions(
            audio_pad_token=audio_pad_token,
            text_pad_token=text_pad_token,
            tts_system_prompt=tts_system_prompt,
            channels=channels,
            audio_channel_pad=audio_channel_pad,
            audio_bos_token=audio_bos_token,
            audio_eos_token=audio_eos_token,
            delay_tokens_len=delay_tokens_len,
        )
        self.vocab = DialogueFormat(tokenizer, self.options)
        self.audio_pad_token, self.text_pad_token = audio_pad_token, text_pad_token
        self.tts_system_prompt = self.vocab.system_prompt
        self.channels, self.audio_channel_pad = channels, audio_channel_pad
        self.audio_bos_token, self.audio_eos_token = audio_bos_token, audio_eos_token
        self.delay_tokens_len = delay_tokens_len
        self.audio_pad_token_id, self.text_pad_token_id = self.vocab.audio_pad_id, self.vocab.text_pad_id
        self._no_frames = np.empty((0, channels), np.int32)

    def make_voice_clone_prompt(self, prompt_audio_tokens_len: int) -> str:
        """Return the markup of a reference voice block with `prompt_audio_tokens_len` frames."""
        return VOICE_PROMPT + self.options.audio_pad_token * prompt_audio_tokens_len

    def make_ensemble(self, prompt_audio_tokens: Any = None, time_axis: int | None = None) -> mx.array:
        """Return the grid of the system prompt and the reference voice, without a final `<|im_end|>`."""
        return mx.array(self._build_prefix(prompt_audio_tokens, time_axis, "prompt_audio_tokens"))

    def make_user_prompt(self, text: str, audio_tokens: Any, time_axis: int | None = None) -> mx.array:
        """Return the grid of `<|im_end|>`, a user turn, and the header of the assistant's reply."""
        frames = self._validate_frames(audio_tokens, time_axis, "audio_tokens")
        turn = self._build_turn(self.vocab.headers[True][USER], self._encode_text(text, "text"), frames, "text")
        header = self.vocab.headers[True][ASSISTANT]
        reply = self.vocab.make_padding_grid(len(header))
        reply[:, 0] = header
        return mx.array(np.concatenate([turn, reply]))

    def make_prompt(
        self, conversations: Sequence[Mapping[str, Any]], ref_audio_codes: Any = None, time_axis: int | None = None
    ) -> Prompt:
        """Return the grid up to the audio BOS of the last turn, which is the assistant turn to generate.

        Args:
            conversations: Turns with `role`, `text` and `audio_codes`, as in a corpus. The last needs no codes.
            ref_audio_codes: The reference audio's codes, for voice cloning.
            time_axis: The frame axis of all codes.
        """
        if not all(isinstance(turn, Mapping) for turn in conversations):
            raise DataError(f"must be a list of turns, not {format_value(conversations)}", field="conversations")
        roles = [read_role(turn.get("role"), f"conversations[{i}].role") for i, turn in enumerate(conversations)]
        if roles[-1:] != [ASSISTANT]:
            raise DataError("must end with the assistant turn to synthesize", field="conversations")
        blocks = [self._build_prefix(ref_audio_codes, time_axis, "ref_audio_codes")]
        for index, (turn, role) in enumerate(zip(conversations, roles, strict=True)):
            field = f"conversations[{index}]"
            follows_a_block = len(blocks[-1]) > 0
            header = self.vocab.headers[follows_a_block][role]
            text = self._encode_text(turn.get("text"), f"{field}.text")
            if index < len(roles) - 1:
                frames = self._validate_frames(turn.get("audio_codes"), time_axis, f"{field}.audio_codes")
                blocks.append(self._build_turn(header, text, frames, f"{field}.text"))
        lead = self.options.delay_tokens_len
        blocks.append(self._build_turn(header, text[:lead], self._no_frames, "text")[:-1])  # without its EOS row
        grid, pending = np.concatenate(blocks), np.append(text[lead:], [self.vocab.text_pad_id])
        return Prompt(mx.array(grid), mx.array([True] * len(grid)), mx.array(pending, mx.int32))

    def pad_prompts(self, prompts: Sequence[Prompt]) -> Prompt:
        """Batch `prompts` with left padding, so that every audio BOS is at the last position."""
        if not prompts:
            raise ValueError("pad_prompts requires at least one prompt")
        width = max(len(prompt.input_ids) for prompt in prompts)
        steps = max(len(prompt.pending_text) for prompt in prompts)
        grid = self.vocab.make_padding_grid(len(prompts) * width).reshape(len(prompts), width, -1)
        mask: np.ndarray = np.zeros((len(prompts), width), bool)
        pending = np.full((len(prompts), steps), self.vocab.text_pad_id, np.int32)
        for row, prompt in enumerate(prompts):
            start = width - len(prompt.input_ids)
            grid[row, start:], mask[row, start:] = np.asarray(prompt.input_ids), True
            pending[row, : len(prompt.pending_text)] = np.asarray(prompt.pending_text)
        return Prompt(mx.array(grid), mx.array(mask), mx.array(pending))

    def next_input(self, prompt: Prompt, step: int, frame: Any) -> mx.array:
        """Return the next model input, of shape ([b,] 1, 1 + channels).

        Args:
            prompt: The prompt, which holds the remaining text.
            step: The index of `frame`, from 0.
            frame: The generated codes, of shape ([b,] channels). An MLX array is not evaluated.
        """
        frame = frame if isinstance(frame, mx.array) else mx.array(np.asarray(frame))
        shape = (*prompt.pending_text.shape[:-1], self.options.channels)
        if frame.shape != shape or not mx.issubdtype(frame.dtype, mx.integer):
            raise DataError(f"must be integers of shape {shape}, not {frame.dtype} {frame.shape}", field="frame")
        if step < 0:
            raise ValueError(f"step must be a frame index >= 0, got {step}")
        text = prompt.pending_text[..., min(step, prompt.pending_text.shape[-1] - 1), None]
        return mx.concatenate([text, frame.astype(mx.int32)], axis=-1)[..., None, :]

    def _build_prefix(self, codes: Any, time_axis: int | None, field: str) -> np.ndarray:
        voice = self._no_frames if codes is None else self._validate_frames(codes, time_axis, field)
        grid = self.vocab.make_padding_grid(self.vocab.get_prefix_length(len(voice)))
        self.vocab.write_prefix(grid, 0, voice)
        return grid

    def _build_turn(self, header: np.ndarray, text: np.ndarray, frames: np.ndarray, field: str) -> np.ndarray:
        if len(text) > self.vocab.get_max_text_length(len(frames)):
            raise DataError(
                self.vocab.format_text_length_error(len(text), len(frames)), field=field, kind="text too long"
            )
        grid = self.vocab.make_padding_grid(self.vocab.get_turn_length(len(header), len(text), len(frames)))
        self.vocab.write_turn(grid, 0, header, text, frames)
        return grid

    def _encode_text(self, text: Any, field: str) -> np.ndarray:
        return self.vocab.encoder.encode([read_text(text, field).decode()]).values

    def _validate_frames(self, codes: Any, time_axis: int | None, field: str) -> np.ndarray:
        """Validate `codes` and return them as (frames, channels)."""
        channels, limit = self.options.channels, self.options.audio_channel_pad
        if time_axis not in (None, 0, 1):
            raise ValueError(f"time_axis must be 0, 1 or None, got {time_axis!r}")
        try:
            array = np.asarray(codes)
        except ValueError, RuntimeError, TypeError:
            raise DataError("is ragged or not numeric: pass a 2-D array of integer codes", field=field) from None
        if codes is None or not array.size:
            raise DataError("has no frames", field=field, kind="no frames")
        if array.ndim != 2 or array.dtype.kind not in "iu":
            reason = f"must be integer codes with a time axis and a codebook axis, not {array.dtype} {array.shape}"
            raise DataError(reason, field=field, kind="wrong type")
        if time_axis is None:
            could_be_levels = [size in (channels, _CODEC_LEVELS) for size in array.shape]
            if sum(could_be_levels) != 1:
                reason = f"has shape {array.shape}, so the time axis is ambiguous: pass time_axis=0 or 1"
                raise DataError(reason, field=field, value=array.shape, kind="transposed levels")
            time_axis = could_be_levels.index(False)
        frames = read_frames(array.T if time_axis else array, channels, field)
        if frames.min() < 0 or frames.max() >= limit:
            code = to_json_value(frames[(frames < 0) | (frames >= limit)][0])
            raise DataError(f"contains {code}, but the valid range is 0 to {limit - 1}", field=field, value=code)
        return frames
