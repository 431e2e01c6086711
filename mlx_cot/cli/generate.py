"""Generate speech for texts, or read a document aloud. Each text gives one JSONL row, and optionally audio."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_cot.cli.flags import add_flags, add_model_flags, get_provided_options
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.errors import DataError, format_value
from mlx_cot.generation.options import SamplingOptions
from mlx_cot.runtime.files import STANDARD_STREAM, attach_filename, open_atomic, validate_output_paths
from mlx_cot.runtime.progress import track_progress

if TYPE_CHECKING:
    from mlx_cot.generation.generator import Generator

_STEERING_FLAGS = ("speaker", "reasoning", "emotion", "pace", "pitch", "prosody", "voice", "speed", "language")


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("generate", __doc__)
    add_flags(parser, "sampling", SamplingOptions)
    parser.add_argument(
        "model", metavar="MODEL", help="starter, a run, a checkpoint, or a pretrained model's directory or hub name"
    )
    texts = parser.add_mutually_exclusive_group(required=True)
    texts.add_argument("--text", action="append", help="the text to synthesize; may be repeated")
    help_text = "a UTF-8 file with one text on each line, or a file of rows; - for standard input"
    texts.add_argument("--texts", type=Path, metavar="FILE", help=help_text)
    help_text = "read a plain text or Markdown file into one audio file; - for standard input"
    texts.add_argument("--document", type=Path, metavar="FILE", help=help_text)
    help_text = "write the rows here (default: standard output, except with --document or --wav -)"
    parser.add_argument("--out", type=Path, metavar="FILE", help=help_text)
    help_text = "write audio, by suffix as .wav, .mp3, .m4a, .flac, .opus and others. Several texts give NAME-1.wav "
    help_text += "and so on. Also takes a directory, or - for WAV on standard output"
    parser.add_argument("--wav", type=Path, metavar="PATH", help=help_text)
    parser.add_argument("--play", action="store_true", help="play the audio")
    parser.add_argument("--subtitles", type=Path, metavar="FILE", help="with --document: write a .srt or .vtt file")
    parser.add_argument("--overwrite", action="store_true", help="replace files that exist")
    parser.add_argument("--quiet", action="store_true", help="do not print the model's reasoning and plan")
    add_model_flags(parser)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], help="dtype of the weights (default: as stored)")
    parser.add_argument("--quantize", type=int, choices=[4, 8], help="quantize the weights to this many bits")
    parser.add_argument("--no-compile", action="store_true", help="skip mx.compile: faster startup, slower decoding")

    steering = parser.add_argument_group("steering")
    steering.add_argument(
        "--speaker", metavar="NAME", help="speaker name or id; -1 for none (default: the one with most rows)"
    )
    steering.add_argument("--reasoning", metavar="TEXT", help="prose for the think block (default: generated)")
    for tag, example in ("emotion", "sad"), ("pace", "slow"), ("pitch", "low"):
        steering.add_argument(f"--{tag}", metavar="TAG", help=f"such as {example}")
    steering.add_argument("--plan", help="a plan, or a row that has one, as JSON or a file (default: generated)")
    help_text = "change one word of the plan, such as 'never: higher and longer' or '#2: lower'; may be repeated"
    steering.add_argument("--change", action="append", default=[], metavar="WORD:HOW", help=help_text)
    steering.add_argument("--speed", type=float, metavar="X", help="from 0.5 to 2 (default: 1)")
    help_text = "respellings, one on each line, such as 'Siobhan = shiv awn'"
    steering.add_argument("--lexicon", type=Path, metavar="FILE", help=help_text)
    help_text = "the language in which numbers are spelled out (default: the model's)"
    steering.add_argument("--language", metavar="CODE", help=help_text)
    steering.add_argument("--prosody", type=float, nargs=6, metavar="X", help="for a model trained with --prosody")
    steering.add_argument("--voice", metavar="FILE", help="for a dialogue model: reference audio for voice cloning")
    return run_command(parser, _run_generation, argv)


def _run_generation(arguments: argparse.Namespace) -> None:
    from mlx_cot.tokenization.lexicon import load_lexicon

    if arguments.subtitles and not arguments.document:
        raise ValueError("--subtitles requires --document")
    if arguments.wav == STANDARD_STREAM and sys.stdout.isatty():
        raise ValueError("--wav - writes audio to standard output, which is a terminal: redirect it, or use --play")
    keywords = {name: getattr(arguments, name) for name in _STEERING_FLAGS}
    keywords |= {"plan": _parse_plan(arguments.plan), "change": _parse_changes(arguments.change)}
    keywords |= {"lexicon": arguments.lexicon and load_lexicon(arguments.lexicon)}
    keywords |= get_provided_options(arguments, SamplingOptions)
    failed_count = (_read_document if arguments.document else _generate_texts)(arguments, keywords)
    if failed_count:
        raise ValueError(
            f"the speech of {failed_count:,} of the texts is truncated, but was written: try another --seed, "
            "or more --attempts"
        )


def _load_generator(arguments: argparse.Namespace) -> Generator:
    from mlx_cot.generation.generator import Generator

    load_options = {name: getattr(arguments, name) for name in ("checkpoint", "base", "dtype", "quantize")}
    return Generator.load(arguments.model, **load_options, compile=not arguments.no_compile)


def _read_document(arguments: argparse.Namespace, keywords: dict[str, Any]) -> int:
    """Return the number of sentences that stayed truncated."""
    from mlx_cot.generation.narration import read_document

    keywords |= {"subtitles": arguments.subtitles, "rows": arguments.out}
    keywords |= {"play": arguments.play, "overwrite": arguments.overwrite}
    return len(read_document(_load_generator(arguments), arguments.document, arguments.wav, **keywords).failed_lines)


def _generate_texts(arguments: argparse.Namespace, keywords: dict[str, Any]) -> int:
    """Return the number of texts that stayed truncated."""
    import numpy as np

    from mlx_cot.audio.listening import encode_wav, load_decoder
    from mlx_cot.audio.output import open_player
    from mlx_cot.codecs import sound_codec
    from mlx_cot.generation.text_files import get_row_conditioning, read_text_inputs
    from mlx_cot.tokenization.documents import get_display_name

    rows = read_text_inputs(arguments.texts) if arguments.texts else []
    text_count, is_piped = len(arguments.text or rows), arguments.wav == STANDARD_STREAM
    wav_paths = [] if is_piped else _list_wav_paths(arguments.wav, text_count)
    _validate_output_paths(wav_paths, arguments)

    generator = _load_generator(arguments)
    model, provided = generator.model, {name for name, value in keywords.items() if value is not None}
    if arguments.wav or arguments.play:
        load_decoder(model.spec.codec)
    texts = arguments.text or [
        {name: value for name, value in get_row_conditioning(row, model).items() if name not in provided}
        | {"text": row.text, "source": (get_display_name(arguments.texts), row.line)}
        for row in rows
    ]
    speeches = generator.each(texts, **keywords)

    failed_count, piped_samples = 0, []
    with ExitStack() as stack:
        play = arguments.play and stack.enter_context(open_player(sound_codec(model.spec.codec).sample_rate))
        advance = stack.enter_context(track_progress("generating", text_count, " texts"))
        write_row = None
        for index, speech in enumerate(speeches):
            if arguments.out or not (is_piped or (arguments.play and sys.stdout.isatty())):
                # Opened after the first result, so that an earlier failure creates no empty file.
                write_row = write_row or stack.enter_context(_open_row_writer(arguments.out, arguments.overwrite))
                write_row(speech.row())
            if wav_paths:
                wav_paths[index].parent.mkdir(exist_ok=True)
                speech.save(wav_paths[index], arguments.overwrite)
            if is_piped:
                piped_samples.append(speech.samples)
            if arguments.text and not arguments.quiet:
                print(replace(speech, problem=None), file=sys.stderr)  # already reported as a warning
            if play:
                play(speech.samples)
            failed_count += speech.has_failed
            advance(1)
    if is_piped:  # written last, because a WAV header has the length
        sys.stdout.buffer.write(encode_wav(np.concatenate(piped_samples), speech.sample_rate))
    return failed_count


@contextmanager
def _open_row_writer(path: Path | None, overwrite: bool) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield a function that writes one JSONL row to `path`, or to standard output if `path` is None.

    A new file is written in place, so an interrupted command keeps its finished rows. An existing file is replaced
    only after the last row.
    """
    if path is None or path == STANDARD_STREAM:
        yield lambda row: print(json.dumps(row), flush=True)
        return
    with attach_filename(path), open_atomic(path) if overwrite and os.path.lexists(path) else path.open("xb") as file:

        def write_row(row: dict[str, Any]) -> None:
            file.write(json.dumps(row).encode() + b"\n")
            file.flush()

        yield write_row


def _list_wav_paths(wav: Path | None, count: int) -> list[Path]:
    """Return one WAV path for each of `count` texts, numbered from 1 if there are several or `wav` is a directory."""
    if wav is None:
        return []
    numbers = [str(number).zfill(len(str(count))) for number in range(1, count + 1)]
    if wav.is_dir() or not wav.suffix:
        return [wav / f"{number}.wav" for number in numbers]
    return [wav] if count == 1 else [wav.with_stem(f"{wav.stem}-{number}") for number in numbers]


def _validate_output_paths(wav_paths: list[Path], arguments: argparse.Namespace) -> None:
    from mlx_cot.audio.output import get_audio_format

    if wav_paths:
        get_audio_format(wav_paths[0])
    if arguments.wav == STANDARD_STREAM or (
        wav_paths and not wav_paths[0].parent.exists() and not arguments.wav.suffix
    ):
        wav_paths = [arguments.wav]  # standard output, or a directory that will be created
    inputs = filter(None, (arguments.texts, arguments.lexicon))
    validate_output_paths([*filter(None, [arguments.out]), *wav_paths], inputs, arguments.overwrite)


def _parse_plan(source: str | None) -> Any:
    """Parse `--plan`, which is inline JSON or the path of a JSON file."""
    if source is None:
        return None
    is_inline = source.lstrip().startswith(("[", "{")) and source.rstrip().endswith(("]", "}"))
    file = "--plan" if is_inline else source
    try:
        value = json.loads(source if is_inline else Path(source).expanduser().read_bytes())
    except RecursionError:
        raise DataError("exceeds the nesting depth limit", file=file, kind="plan") from None
    except ValueError as error:
        raise DataError(f"is not one JSON value ({error})", file=file, kind="plan") from error
    if not value:
        raise DataError("contains no usable plan", file=file, kind="plan")
    return value


def _parse_changes(flag_values: list[str]) -> dict[str, str]:
    """Parse `--change WORD:HOW` values into a dict, joining the edits of a repeated word."""
    changes: dict[str, str] = {}
    for change in flag_values:
        word, colon, edit = change.rpartition(":")
        if not colon:
            raise ValueError(f"--change takes WORD:HOW, such as 'never: higher and longer', not {format_value(change)}")
        changes[word] = f"{changes.get(word, '')} {edit}"
    return changes
