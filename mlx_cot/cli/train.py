"""Train a TTS model from scratch, or fine-tune a pretrained one. Under mlx.launch, training is data-parallel."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlx_cot.cli.flags import (
    add_dataset_flags,
    add_flags,
    add_iterator_flags,
    check_dataset_keywords,
    get_dataset_keywords,
    get_iterator_keywords,
    get_provided_options,
    open_dataset,
)
from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.cli.sampling_flags import SAMPLING_FLAGS, add_sampling_flags, open_mixture
from mlx_cot.errors import DataError, escape_control_characters, import_extra
from mlx_cot.training.options import TrainOptions

if TYPE_CHECKING:
    from mlx_cot.datasets.dataset import Dataset
    from mlx_cot.datasets.spec import Spec
    from mlx_cot.models.checkpoints import Checkpoint
    from mlx_cot.training.trainer import Trainer

# A resumed run takes omitted flags from its checkpoint's notes, except these and those that Trainer restores itself.
_UNSAVED_FLAGS = ("data", "out", "resume", "allow_changes", "checkpoint", "tokenizer", "cache_dir")
# argparse sets these flags to None when they are omitted. Other omitted flags are absent from the namespace.
_NONE_WHEN_OMITTED = ("layout", "validation", "samples", "report_to", "project_name", *SAMPLING_FLAGS)


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("train", __doc__)
    parser.epilog = "Without --batch-size or --max-tokens, --max-tokens is 2,048, or the longest row's length."
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the run directory")
    parser.add_argument("--resume", action="store_true", help="resume from the latest checkpoint, with its flags")
    parser.add_argument(
        "--allow-changes", action="store_true", help="resume with other optimizer settings, or with added rows"
    )
    parser.add_argument("--checkpoint", metavar="WHICH", help="checkpoint of the --model run: latest, best or a step")
    parser.add_argument(
        "--validation",
        action="append",
        type=os.path.abspath,
        metavar="DATA",
        help="validate on these rows instead of --validation-fraction; may be repeated",
    )
    samples_help = "samples to generate at each validation, in RUN/samples (default: 3, or 0 without validation)"
    parser.add_argument("--samples", type=int, metavar="N", help=samples_help)
    parser.add_argument("--report-to", choices=["wandb", "none"], help="also log metrics and samples to this tracker")
    parser.add_argument("--project-name", metavar="NAME", help="wandb project (default: chosen by wandb)")
    add_flags(parser, "training", TrainOptions)
    add_dataset_flags(parser, omit=["pad_token_id"])
    add_sampling_flags(parser)
    add_iterator_flags(parser, omit=("epochs", "rank", "world_size"))
    return run_command(parser, _run_training, argv)


def _run_training(arguments: argparse.Namespace) -> None:
    from mlx_cot.models.checkpoints import format_checkpoint_name
    from mlx_cot.training.checkpointing import find_resume_checkpoint
    from mlx_cot.training.reporting import describe_run

    checkpoint = find_resume_checkpoint(arguments.out.expanduser(), arguments.resume)
    flags = _resolve_flags(arguments, checkpoint)
    trainer = _create_trainer(arguments, flags, checkpoint)

    def log_message(text: str) -> None:
        if trainer.group.rank() == 0:
            print(escape_control_characters(text), file=sys.stderr, flush=True)

    log_message(describe_run(trainer.model, trainer.data, trainer.validation))
    if arguments.resume:
        log_message(f"resuming from step {trainer.step:,}")
    try:
        with _open_reporters(trainer, flags) as report:
            trainer.run(report, log=log_message)
    except KeyboardInterrupt:
        if trainer.step:
            log_message(f"stopped after step {trainer.step:,}: continue with --resume")
        raise
    log_message(f"step {trainer.step:,} is saved in {trainer.out}")
    if best := trainer.best:
        location = f"{trainer.out / format_checkpoint_name(best['step'])}, also available as {trainer.out / 'best'}"
        log_message(f"the best validation loss, {best['loss']:.3f}, is at step {best['step']:,}: {location}")


def _resolve_flags(arguments: argparse.Namespace, checkpoint: Checkpoint | None) -> dict[str, Any]:
    flags = {
        name: value for name, value in vars(arguments).items() if value is not None or name not in _NONE_WHEN_OMITTED
    }
    if checkpoint:
        flags = _inherit_flags(checkpoint, flags)
    if arguments.project_name and flags.get("report_to") != "wandb":
        raise ValueError("--project-name requires --report-to wandb")
    if flags.get("report_to") == "wandb":
        import_extra("wandb", "wandb")
    return flags


@contextmanager
def _open_reporters(trainer: Trainer, flags: dict[str, Any]) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yield the `report` callback for `Trainer.run`: the config file, the status line, the samples and wandb."""
    from mlx_cot.cli.run_config import write_run_config
    from mlx_cot.training.reporting import StatusLine, WandbReporter
    from mlx_cot.training.samples import SampleWriter

    first_step = trainer.step
    write_samples, wandb = SampleWriter(trainer, flags.get("samples")), None
    with ExitStack() as stack:
        if flags.get("report_to") == "wandb" and trainer.group.rank() == 0:
            wandb = stack.enter_context(WandbReporter(trainer, flags.get("project_name")))
        status_line = stack.enter_context(closing(StatusLine(trainer.steps)))

        def report(record: dict[str, Any]) -> None:
            if record["step"] == first_step + 1:  # the run directory is now locked
                write_run_config(trainer, flags, first_step)
            status_line(record)
            audio_paths = write_samples(record)
            if wandb:
                wandb(record, audio_paths)

        yield report


def _create_trainer(arguments: argparse.Namespace, flags: dict[str, Any], checkpoint: Checkpoint | None) -> Trainer:
    from mlx_cot.models.checkpoints import Checkpoint
    from mlx_cot.models.language_models import get_tokenizer_name
    from mlx_cot.models.loading import is_speech_model, load_model, resolve_model_name
    from mlx_cot.nn.backbone import SIZES
    from mlx_cot.training.trainer import Trainer

    options = get_provided_options(flags, TrainOptions)
    TrainOptions(**options)  # validates the options before the corpus is opened, which can be slow
    model, spec, keywords = options.pop("model", None), None, get_dataset_keywords(flags)

    name = model and resolve_model_name(model, is_resumed=arguments.resume)
    is_stored = name is not None and name not in SIZES
    if checkpoint:
        spec = checkpoint.read_spec()
        if checkpoint.written_format == 1:  # its spec has defaults that were corrected later, so use the flags
            keywords = {"tokenizer": spec.vocab} | keywords
            spec = None
    elif is_stored and is_speech_model(name):
        spec = load_model(model, checkpoint=arguments.checkpoint, lazy=True).spec
        if arguments.checkpoint:
            model = Checkpoint(name, arguments.checkpoint).directory
    elif is_stored:
        keywords = {"tokenizer": get_tokenizer_name(model)} | keywords
    if arguments.checkpoint and (checkpoint or spec is None):
        raise ValueError(f"--checkpoint {arguments.checkpoint} requires --model RUN, and cannot be used with --resume")

    if spec is None and not checkpoint:
        keywords = {"text_language": _detect_text_language(flags["data"])} | keywords

    data = open_mixture(
        flags["data"], flags, lambda source: _open_training_data(source, flags.get("layout"), spec, keywords)
    )
    read_options = {name: keywords[name] for name in ("cache_dir", "on_error") if name in keywords}
    return Trainer(
        data,
        arguments.out,
        model=model,
        validation=data.spec.open(flags["validation"], **read_options) if "validation" in flags else None,
        batches={name: value for name, value in get_iterator_keywords(flags).items() if name != "epochs"},
        resume=arguments.resume,
        allow_changes=arguments.allow_changes,
        notes=_select_saved_flags(flags),
        **options,
    )


def _detect_text_language(sources: list[str]) -> str:
    from mlx_cot.corpus.prompts import read_prompt_rows
    from mlx_cot.corpus.sources import find_files
    from mlx_cot.tokenization.verbalization import LANGUAGE_SAMPLE_SIZE, detect_language

    texts: list[str] = []
    for file in islice((file for source in sources for file in find_files([source])), LANGUAGE_SAMPLE_SIZE):
        with suppress(DataError):  # opening the corpus reports it
            for row in islice(read_prompt_rows(file), LANGUAGE_SAMPLE_SIZE - len(texts)):
                texts.append(row.text)
    return detect_language(texts)


def _open_training_data(source: list[str], layout: str | None, spec: Spec | None, keywords: dict[str, Any]) -> Dataset:
    if spec is None:
        return open_dataset(source, layout, **keywords)
    if layout not in (None, spec.layout.name) and "aligned" not in keywords:
        raise ValueError(f"this model reads the {spec.layout.name} layout, not --layout {layout}")
    check_dataset_keywords(spec.layout.name, keywords)
    return spec.open(source, **keywords)


def _inherit_flags(checkpoint: Checkpoint, flags: dict[str, Any]) -> dict[str, Any]:
    """Return `flags`, completed with those that the checkpoint's notes contain."""
    with checkpoint.wrap_state_errors():
        notes = checkpoint.state["notes"]
    saved = _select_saved_flags(notes) if isinstance(notes, dict) else {}
    if "validation_fraction" in flags:
        saved.pop("validation", None)
    return saved | flags


def _select_saved_flags(flags: dict[str, Any]) -> dict[str, Any]:
    excluded = {*_UNSAVED_FLAGS, *get_provided_options(flags, TrainOptions), *get_iterator_keywords(flags)}
    return {name: value for name, value in flags.items() if name not in excluded}
