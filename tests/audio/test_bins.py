import json

import numpy as np
import pytest

from mlx_cot.audio.bins import BinEdges, BinsFile, SpeakerBins
from mlx_cot.audio.features import Prosody
from mlx_cot.audio.forced_alignment import Alignment
from mlx_cot.audio.prosody import PitchTrack, compute_energies
from mlx_cot.errors import DataError


def make_prosody(pitches, levels, seconds=None, pace=15.0):
    spans = tuple((1.1, 1.1 + length) for length in seconds or [0.4] * len(pitches))
    return Prosody(pace, 200.0, Alignment(("w",) * len(spans), spans), list(pitches), list(levels))


def get_plan_column(edges, prosody, name):
    return [word[name] for word in edges.build_plan(prosody, 12.5)]


def test_48_voiced_words_give_quantile_bins():
    prosody = make_prosody(np.geomspace(90, 300, 48), np.linspace(-40, -10, 48))
    edges = BinEdges.fit([prosody], is_single_speaker=True)
    assert get_plan_column(edges, prosody, "pitch_bin") == np.repeat(range(16), 3).tolist()
    assert get_plan_column(edges, prosody, "energy_bin") == np.repeat(range(8), 6).tolist()
    assert BinEdges.fit([prosody], is_single_speaker=False).word_pitch_hz is None
    prosody.word_pitches[0] = None
    assert BinEdges.fit([prosody], is_single_speaker=True).word_pitch_hz is None


def test_fewer_words_use_recording_relative_bins():
    prosody = make_prosody([50, 190, 200, 230, 450, None], [-60, -22, -20, -20, -14, 0])
    edges = BinEdges.fit([prosody], is_single_speaker=True)
    assert get_plan_column(edges, prosody, "pitch_bin") == [0, 7, 8, 10, 15, 16]
    assert get_plan_column(edges, prosody, "energy_bin") == [0, 4, 4, 4, 6, 7]
    assert get_plan_column(edges, make_prosody([None], [-20]), "pitch_bin") == [16]


def test_duration_bins():
    prosody = make_prosody([200] * 5, [-20] * 5, seconds=[0.02, 0.12, 0.2, 0.48, 4])
    edges = BinEdges.fit([prosody], is_single_speaker=True)
    assert get_plan_column(edges, prosody, "dur_frames") == [1, 2, 2, 6, 50]
    assert get_plan_column(edges, prosody, "dur_bin") == [0, 1, 1, 5, 15]


def test_durations_use_codec_frame_rate():
    prosody = make_prosody([200], [-20], seconds=[0.48])
    [word] = BinEdges.fit([prosody], is_single_speaker=True).build_plan(prosody, 21.53)
    assert (word["dur_frames"], word["dur_bin"]) == (10, 8)


@pytest.mark.parametrize(
    ("paces", "tags"),
    [(range(10, 22), ["slow"] * 4 + ["normal"] * 4 + ["fast"] * 4), ([10, 15, 16], ["slow", "normal", "normal"])],
)
def test_pace_tags(paces, tags):
    recordings = [make_prosody([200], [-20], pace=pace) for pace in paces]
    assert [
        BinEdges.fit(recordings, is_single_speaker=True).compute_tags(prosody)["pace"] for prosody in recordings
    ] == tags


def test_constant_prosody_gets_middle_tags():
    recordings = [make_prosody([200], [-20])] * 20
    assert BinEdges.fit(recordings, is_single_speaker=True).compute_tags(recordings[0]) == {
        "pace": "normal",
        "pitch": "mid",
    }


def test_octave_errors_are_excluded_from_pitch():
    track = PitchTrack(np.arange(12) / 100 + 0.005, np.array([200] * 6 + [100, 400, 99, 401, 401, 200]))
    assert track.mean(0.06, 0.10) == pytest.approx(200)  # of 100 and 400
    assert track.mean(0.08, 0.12) is None


def test_word_pitch_and_energy():
    track = PitchTrack(np.arange(12) / 100 + 0.005, np.array([160, 250, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]))
    assert track.mean(0, 0.08) == pytest.approx(200)
    assert track.mean(0, 0.09) is None
    assert track.mean(1, 2) is None
    assert track.mean(0, 0.01) is None  # one voiced step is too few
    square = np.tile([0.1, -0.1], 50) * np.repeat([1, 10], 50)
    assert compute_energies(square, 100, [(0, 0.5), (0.5, 1)]) == pytest.approx([-20, 0])


def test_bins_file_format_1_round_trips(tmp_path):
    edges = {"word_pitch_hz": None, "word_energy_db": None, "pace_letters_per_s": [9, 11], "pitch_hz": [180, 220]}
    content = {"format": 1, "codec": "mimi", "speakers": {"ann": {"id": 4, "edges": edges}}, "unnamed": None}
    path = tmp_path / "rows.bins.json"
    path.write_text(json.dumps(content), encoding="utf-8-sig")
    assert BinsFile.load(path).speakers == {"ann": SpeakerBins(4, BinEdges(None, None, [9, 11], [180, 220]))}
    assert json.loads(BinsFile.load(path).to_json()) == content

    spellings = {"Jose\u0301": {"id": 0, "edges": edges}, "Jos\xe9": {"id": 1, "edges": edges}}
    path.write_text(json.dumps(content | {"speakers": spellings}))
    assert {name: speaker.id for name, speaker in BinsFile.load(path).speakers.items()} == {"Jos\xe9": 0}

    edges["pitch_hz"].reverse()
    for invalid, message in [(content, "pitch_hz"), ({"format": 2}, "format 2"), ([], r"valid \.bins\.json")]:
        path.write_text(json.dumps(invalid))
        with pytest.raises(DataError, match=message):
            BinsFile.load(path)
