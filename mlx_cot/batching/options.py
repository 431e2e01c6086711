"""The options of `iterate_batches`."""

from dataclasses import KW_ONLY, dataclass

from mlx_cot.options import Options, option

DEFAULT_BATCH_SIZE = 32
_MAX_INT32 = 2**31 - 1


@dataclass(frozen=True)
class BatchOptions(Options):
    batch_size: int | None = option(None, "rows in a batch (default: 32, without max_tokens)", low=1, high=_MAX_INT32)
    _: KW_ONLY
    max_tokens: int | None = option(None, "rows x width of a batch never exceeds this", low=1, high=_MAX_INT32)
    max_shapes: int | None = option(16, "at most this many batch shapes; none pads each to its longest row", low=1)
    shuffle: bool = option(True, "a new order and new batch members each epoch; else the dataset's order")
    seed: int = option(0, "seeds the order and the prompt dropout")
    epochs: int | None = option(1, "passes over the data; none repeats indefinitely")
    drop_last: bool = option(False, "drop rows that do not fill a batch, instead of adding filler rows")
    heaviest_first: bool = option(False, "start with a batch of each shape, largest first, to test memory at once")
    rank: int | None = option(None, "this process's rank (default: from mx.distributed)")
    world_size: int | None = option(None, "the number of processes (default: from mx.distributed)", low=1)
    prefetch: int = option(0, "build at least this many batches ahead, on a thread", high=10_000)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.batch_size and self.max_tokens:
            raise ValueError(f"set batch_size or max_tokens, not both: got {self.batch_size} and {self.max_tokens}")
        if not self.max_tokens and not self.batch_size:
            object.__setattr__(self, "batch_size", DEFAULT_BATCH_SIZE)
