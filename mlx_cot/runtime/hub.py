"""Hugging Face Hub downloads, and the listing and fingerprinting of model files. Every download goes through here."""

import logging
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash

from mlx_cot.errors import DownloadError, DownloadErrorKind, SourceNotFoundError, UnverifiedCacheError
from mlx_cot.runtime.progress import create_download_bar_class

# Opening a connection passes the timeout to a selector as 32-bit milliseconds, which overflow at 24.8 days.
_MAX_TIMEOUT_SECONDS = 24 * 60 * 60
# macOS stores extended attributes as AppleDouble files, `._NAME`, in archives and on exFAT and network volumes.
_APPLE_DOUBLE_PREFIX = "._"
_SHARD_NAME = re.compile(r"(?P<stem>.+)-(?P<index>\d+)-of-(?P<count>\d+)\.safetensors")
_LFS_POINTER_PREFIX = b"version https://git-lfs"


def download_files(
    source: str | os.PathLike[str],
    patterns: Sequence[str],
    *,
    revision: str | None = None,
    local_files_only: bool = False,
) -> Path:
    """Return the directory of `source`. For a repository, first download the files that match any of `patterns`.

    An unreachable hub is no error if the cache has those files. A pattern may match nothing, and if none matches,
    the returned directory may not exist.
    """
    directory = Path(source).expanduser()
    if source and directory.is_dir():
        return directory
    if not isinstance(source, str) or source[:1] in "./~" or directory.exists():
        raise SourceNotFoundError(f"{os.fspath(source)!r} is not a directory", os.fspath(source), "not_found")
    from huggingface_hub import constants, snapshot_download

    # These take precedence over snapshot_download's arguments.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)
    logging.getLogger(snapshot_download.__module__).addFilter(_is_relevant_record)
    try:
        return Path(
            snapshot_download(
                source,
                revision=revision,
                allow_patterns=list(patterns),
                ignore_patterns=[f"{_APPLE_DOUBLE_PREFIX}*", f"*/{_APPLE_DOUBLE_PREFIX}*"],
                local_files_only=local_files_only,
                tqdm_class=create_download_bar_class(),
            )
        )
    except Exception as error:  # the client, its HTTP library and its Xet extension share no base class
        raise _convert_error(error, source) from error


def split_hub_name(name: str) -> tuple[str, str]:
    """Split `owner/model/sub/directory` into the repository and the subdirectory. A local path is not split."""
    if name.startswith((".", "/", "~")) or Path(name).exists():
        return name, ""
    parts = name.strip("/").split("/")
    return "/".join(parts[:2]), "/".join(parts[2:])


def check_cache_is_authoritative(source: str, revision: str | None = None) -> None:
    """Call this before reporting that `source` lacks a file. Raise if the file may only be absent from the cache.

    Reaching the hub caches the repository's file listing, so a snapshot without one was returned unverified.
    """
    if Path(source).expanduser().is_dir():
        return
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        get_cached_repo_tree(source, revision=revision)
    except CachedRepoTreeNotFoundError as error:
        reason = "required files are not in the cache, and the hub was not reached. Retry with network access"
        raise UnverifiedCacheError(f"cannot download {source!r}: {reason}", source, "incomplete") from error


def find_files(directory: Path, pattern: str) -> list[Path]:
    """Return the files that match the glob `pattern`, sorted, excluding AppleDouble files."""
    paths = directory.glob(pattern)
    return sorted(path for path in paths if path.is_file() and not path.name.startswith(_APPLE_DOUBLE_PREFIX))


def find_model_files(directory: Path, pattern: str) -> list[Path]:
    """Like `find_files`, but raise DownloadError for a missing shard or a Git LFS pointer."""
    paths = find_files(directory, pattern)
    for path in paths:
        if problem := _find_missing_shard(path) or _detect_lfs_pointer(path):
            raise DownloadError(f"incomplete download in {directory}: {problem}", str(directory), "incomplete")
    return paths


def _find_missing_shard(path: Path) -> str | None:
    if not (match := _SHARD_NAME.fullmatch(path.name)):
        return None
    shard_count = int(match["count"])
    present_count = len(find_files(path.parent, f"{match['stem']}-*-of-{match['count']}.safetensors"))
    if present_count >= shard_count:
        return None
    return f"found {present_count} of the {shard_count} shards of {match['stem']!r}. Download the others"


def _detect_lfs_pointer(path: Path) -> str | None:
    with path.open("rb") as file:
        is_pointer = file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX
    return f"{path.name} is a Git LFS pointer. Run `git lfs pull` there" if is_pointer else None


def _is_relevant_record(record: logging.LogRecord) -> bool:
    """Callers probe for alternative file names, so a pattern without a match needs no warning."""
    return not record.getMessage().startswith("No files matched")


def _convert_error(error: Exception, source: str) -> DownloadError:
    from huggingface_hub.errors import IncompleteSnapshotError, LocalEntryNotFoundError

    is_cache_miss = isinstance(error, LocalEntryNotFoundError)  # it wraps the error of the failed request, if any
    kind, reason = _classify_error(error.__cause__ if is_cache_miss else error, source)
    if isinstance(error, IncompleteSnapshotError) and kind in ("offline", "network"):
        kind, reason = "incomplete", f"the cached copy is incomplete, and {reason}"
    error_type = SourceNotFoundError if kind == "not_found" else DownloadError
    return error_type(f"cannot download {source!r}: {reason}", source, kind)


def _classify_error(error: BaseException | None, source: str) -> tuple[DownloadErrorKind, str]:
    from huggingface_hub import errors

    detail = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    match error:
        case None:
            return "offline", "downloads are disabled for this operation"
        case errors.OfflineModeIsEnabled():
            return "offline", "offline mode is enabled. Unset HF_HUB_OFFLINE and retry"
        case errors.GatedRepoError():
            action = f"accept its license at https://huggingface.co/{source}, log in with `hf auth login`, and retry"
            return "gated", f"the repository is gated: {action}"
        case errors.HFValidationError():
            return "not_found", "it is neither a directory nor a valid repository name"
        case errors.RepositoryNotFoundError():
            return "not_found", "no such directory or repository. For a private one, log in with `hf auth login`"
        case errors.RevisionNotFoundError():
            return "not_found", "the repository has no such revision"
        case errors.HfHubHTTPError():
            return "network", f"the hub responded with HTTP {error.response.status_code} {error.response.reason_phrase}"
        case errors.HTTPError():  # the HTTP library's base class
            return "network", f"the connection to the hub failed ({detail}). Check the network and retry"
    return "other", detail


def fetch_weight_files(
    source: str, choices: Sequence[Sequence[str]], purpose: str, download: bool = True
) -> list[Path]:
    """Return the files of the first of `choices` whose patterns all match, downloading only those.

    Args:
        source: A directory or a hub repository, which a codec may share with a far larger model.
        choices: Alternative lists of glob patterns, in order of preference.
        purpose: What the files are, for error messages.
        download: If false, use only the local cache.
    """
    try:
        for patterns in choices:
            directory = download_files(source, patterns, local_files_only=not download)
            matches = [find_model_files(directory, pattern) for pattern in patterns]
            if all(matches):
                return [path for paths in matches for path in paths]
        check_cache_is_authoritative(source)
    except DownloadError as error:
        raise type(error)(f"cannot get {purpose}: {error}", error.source, error.kind) from error
    expected = " or ".join(" with ".join(patterns) for patterns in choices)
    raise FileNotFoundError(f"cannot get {purpose} from {source!r}: it needs {expected}")


def fingerprint_files(paths: Iterable[Path]) -> str:
    """Return a digest of the concatenated contents of `paths`."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with open(path, "rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    return digest.hexdigest()
