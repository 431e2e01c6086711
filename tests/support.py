"""What tests share: optional resources, and running a command as a user does."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlx_cot.errors import DownloadError
from mlx_cot.runtime.hub import download_files

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def skip_or_fail(reason):
    """Skip, unless MLX_COT_TEST_ALL says that every test must run."""
    if os.environ.get("MLX_COT_TEST_ALL"):
        pytest.fail(reason)
    pytest.skip(reason)


def require_shared(name):
    path = SHARED / name
    if not path.exists():
        skip_or_fail(f"needs ../shared/{name}")
    return path


def require_module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        skip_or_fail(f"needs {name}")


def require_download(repo, *patterns):
    """The local directory of a Hugging Face repository's matching files."""
    try:
        return download_files(repo, patterns or ["*.json", "*.txt"])
    except DownloadError as error:
        skip_or_fail(f"needs a download: {error}")


def run_module(command, *arguments, **how):
    """Run `python -m mlx_cot.COMMAND` and return the finished process."""
    line = [sys.executable, "-m", f"mlx_cot.{command}", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, **how)
