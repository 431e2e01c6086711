"""File system access: directory scans, audio path resolution, and speaker names from directory names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from mlx_cot.errors import DataError

AUDIO_SUFFIXES: tuple[str, ...] = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".m4b", ".qta", ".aac")
AUDIO_SUFFIXES += (".aiff", ".aif", ".aifc", ".caf", ".au", ".w64", ".sph", ".wma", ".amr", ".g722")
AUDIO_SUFFIXES += (".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".mka", ".webm", ".avi")  # video: the first audio stream
_AUDIO_SUBDIRECTORIES = ("wavs", "", "wav", "clips", "audio")
_MAX_PROBED_NAMES = 50

# Datasets identify a voice by its speaker name, so a generic directory name must not become one.
# Subdirectories of one speaker's corpus: alice/wavs and alice/train are both "alice".
_SUBSET_DIRECTORY = r"(wave?|audio|clip|flac|mp3|ogg|opus|segment|chunk)s?|wavs?[-_]?(16|22|24|44|48).*"
_SUBSET_DIRECTORY += r"|train(ing)?|test|val(id|idation)?|dev|eval|(train|dev|test)-(clean|other)(-\d+)?"
# Directories whose siblings may contain other speakers: home/recordings and home/samples are distinct.
_COLLECTION_DIRECTORY = r"(recording|dataset|sample|sound|file|output)s?|(audio|wav)[-_ ]?files|speakers|voices?"
_COLLECTION_DIRECTORY += r"|data|corpus|speech|raw|clean|processed|out"
_NUMBERED_DIRECTORY = r"(wavs?|audio|clips|recordings?|data(set)?|session|day|take|part|chapter|batch|set)[-_ ]?\d+"


def normalize_name(name: str) -> str:
    """Return a file or speaker name in NFC form, with undecodable bytes escaped so that JSON can encode it."""
    return unicodedata.normalize("NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace"))


def is_audio_file(path: Path) -> bool:
    return path.suffix.lower() in AUDIO_SUFFIXES


def strip_audio_suffix(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return stem if dot + suffix.lower() in AUDIO_SUFFIXES else name


def scan_directory(directory: Path) -> tuple[dict[str, list[Path]], list[DataError]]:
    """Return the non-hidden files by sorted relative stem, and an error for each unreadable subdirectory."""
    files_by_stem = defaultdict(list)
    visited = set()
    os_errors: list[OSError] = []
    for parent, subdirectories, file_names in os.walk(directory, onerror=os_errors.append, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in visited:  # symbolic links may form a cycle
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = _sort_visible_names(subdirectories)
        for name in _sort_visible_names(file_names):
            path = Path(parent, name)
            files_by_stem[normalize_name(path.relative_to(directory).with_suffix("").as_posix())].append(path)
    errors = [
        DataError(f"cannot be listed: {error.strerror}", file=error.filename, kind="unreadable") for error in os_errors
    ]
    return dict(sorted(files_by_stem.items())), errors


def _sort_visible_names(names: list[str]) -> list[str]:
    return sorted(name for name in names if not name.startswith("."))


class DirectoryIndex:
    """Looks up files by stem, independent of Unicode normalization. Each directory is listed once."""

    def __init__(self) -> None:
        self._cache: dict[Path, dict[str, list[Path]]] = {}

    def find_by_stem(self, directory: Path, stem: str) -> list[Path]:
        return self._list_directory(directory).get(normalize_name(stem), [])

    def find_with_language_tag(self, directory: Path, stem: str) -> list[Path]:
        """Return files such as talk.en.srt for `stem="talk"`."""
        return self._list_directory(directory).get(normalize_name(stem) + "/", [])

    def _list_directory(self, directory: Path) -> dict[str, list[Path]]:
        if directory not in self._cache:
            files_by_stem = self._cache[directory] = defaultdict(list)
            try:
                paths = sorted(directory.iterdir())
            except OSError, ValueError:
                paths = []
            for path in paths:
                stem = normalize_name(path.stem)
                files_by_stem[stem].append(path)
                if re.search(r"\.[a-z]{2,3}(-\w+)?$", stem):
                    files_by_stem[stem.rpartition(".")[0] + "/"].append(path)  # no stem contains a slash
        return self._cache[directory]


class AudioPathResolver:
    """Resolves the audio paths of one manifest, with or without their suffixes.

    All relative paths share one `root`: the first of `directory`, its parent and the working directory under which
    any of the first `names` exists.
    """

    def __init__(self, directory: Path, names: Sequence[str]) -> None:
        self._index = DirectoryIndex()
        relative_names = [name for name in names[:_MAX_PROBED_NAMES] if not name.startswith(("/", "~"))]
        candidates = [directory, Path(os.path.abspath(directory)).parent, Path()]
        roots = (root for root in candidates if any(self._find_under_root(root, name) for name in relative_names))
        self.root = next(roots, directory)

    def find_files(self, name: str) -> list[Path]:
        """Return the files that `name` matches. More than one means that it is ambiguous."""
        return self._find_under_root(self.root, name)

    def _find_under_root(self, root: Path, name: str) -> list[Path]:
        if "\0" in name or not name:
            return []
        if os.path.isfile(root / name) and (is_audio_file(Path(name)) or not self._find_by_stem(root, name)):
            return [root / name]
        return self._find_by_stem(root, os.path.expanduser(name.replace("\\", "/")))

    def _find_by_stem(self, root: Path, name: str) -> list[Path]:
        for subdirectory in _AUDIO_SUBDIRECTORIES:
            path = root / subdirectory / name
            if files := list(
                filter(is_audio_file, self._index.find_by_stem(path.parent, strip_audio_suffix(path.name)))
            ):
                return [file for file in files if file.suffix == path.suffix] or files
        return []


def infer_speaker(source: Path, audio: Path) -> str:
    """Return the first non-generic directory name from `source` down to `audio`, else the nearest one above.

    >>> infer_speaker(Path("/rec"), Path("/rec/wavs/alice/monday/1.wav"))
    'alice'
    >>> infer_speaker(Path("/rec/bob/wavs"), Path("/rec/bob/wavs/1.wav"))
    'bob'
    """
    source, audio = Path(os.path.abspath(source)), Path(os.path.abspath(audio))
    if not audio.is_relative_to(source):
        source = audio.parent
    directories = [normalize_name(name) for name in source.parts[1:]]
    for name in map(normalize_name, audio.parent.relative_to(source).parts):
        directories.append(name)
        if not _matches_any(name, _SUBSET_DIRECTORY, _COLLECTION_DIRECTORY):
            break
    components: list[str] = []
    for name in reversed(directories):
        if not components and _matches_any(name, _SUBSET_DIRECTORY):
            continue
        components.insert(0, name)
        if not _matches_any(name, _SUBSET_DIRECTORY, _COLLECTION_DIRECTORY, _NUMBERED_DIRECTORY):
            break
    return "/".join(components) or "/" + "/".join(directories)


def _matches_any(name: str, *patterns: str) -> bool:
    return any(re.fullmatch(pattern, name, re.IGNORECASE) for pattern in patterns)
