"""Discovery of the recordings in a source: a directory, a manifest or one audio file.

`discovery` chooses between manifests and sidecar transcripts. `formats` and `delimited` parse a manifest into records,
and `reader` validates those against `schema`. `transcripts` parses sidecars, and `paths` resolves file names.
"""

from mlx_cot.audio.manifests.discovery import find_recordings
from mlx_cot.audio.manifests.schema import Recording, Segment

__all__ = ["Recording", "Segment", "find_recordings"]
