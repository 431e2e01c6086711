"""List or clear the cache. Cleared entries are rebuilt on demand."""

import argparse
import json
import os
from collections.abc import Sequence

from mlx_cot.cli.runner import create_parser, run_command
from mlx_cot.errors import escape_control_characters


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser("cache", __doc__)
    parser.add_argument("action", choices=["list", "clear"], nargs="?", default="list")
    parser.add_argument("paths", nargs="*", metavar="PATH", help="only entries derived from these files or directories")
    parser.add_argument("--cache-dir", help="(default: MLX_COT_CACHE, else the user's cache directory)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    return run_command(parser, _run_cache_action, argv)


def _run_cache_action(arguments: argparse.Namespace) -> None:
    from mlx_cot.storage.cache import get_cache_root, list_cached_sources

    selected_paths = [normalize(path) for path in arguments.paths for normalize in (os.path.abspath, os.path.realpath)]
    sources = [
        cached
        for cached in list_cached_sources(arguments.cache_dir)
        if not selected_paths or _is_under_paths(cached.source, selected_paths)
    ]
    if arguments.action == "clear":
        for cached in sources:
            cached.remove()
    root, size = str(get_cache_root(arguments.cache_dir)), sum(cached.size for cached in sources)
    if arguments.json:
        source_records = [
            {"source": cached.source, "entries": cached.entries, "bytes": cached.size} for cached in sources
        ]
        print(json.dumps({"folder": root, "bytes": size, "sources": source_records}))
        return
    for cached in sources:
        name = escape_control_characters(cached.source.replace("\n", ", "))
        print(f"{cached.size / 1e6:10,.1f} MB  {name}  ({', '.join(cached.entries)})")
    action = "cleared from" if arguments.action == "clear" else "in"
    print(f"{size / 1e6:10,.1f} MB  {action} {escape_control_characters(root)}")


def _is_under_paths(source: str, paths: list[str]) -> bool:
    """Return whether any file of `source` is one of `paths` or lies under one."""
    from mlx_cot.storage.cache import TOKENIZER_PREFIX

    names = source.removeprefix(TOKENIZER_PREFIX).split("\n")
    return any(name == path or name.startswith(os.path.join(path, "")) for name in names for path in paths)
