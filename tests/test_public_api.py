"""Every name that the user docs show can be imported, and keeps its import path."""

import importlib
import operator
import pkgutil
import re

import pytest
from support import ROOT

# Attributes by module. A released name is never removed from this table without an upgrade step in CHANGELOG.md.
DOCUMENTED_NAMES = {
    "mlx_cot": """
        SAMPLE DataError.to_dict DataWarning Key Layout Region build_plan_schedule iterate_batches load_model mix
        register_layout show show_run FlatDataset DialogueDataset Trainer.run
        Codec.from_json Codec.to_json Codec.levels
        FrameDataset.codebook_sizes FrameDataset.collate FrameDataset.columns FrameDataset.decode FrameDataset.filter
        FrameDataset.lengths FrameDataset.map FrameDataset.report FrameDataset.select FrameDataset.show
        FrameDataset.source_of FrameDataset.speaker_names FrameDataset.speakers FrameDataset.spec FrameDataset.split
        FrameDataset.vocab FrameDataset.with_speakers FrameDataset.without_recordings_of FrameDataset.word_share
        Generator.load Generator.each Generator.stream
        RealtimeProcessor.make_ensemble RealtimeProcessor.make_prompt RealtimeProcessor.make_user_prompt
        RealtimeProcessor.make_voice_clone_prompt RealtimeProcessor.next_input RealtimeProcessor.pad_prompts
        RowLayout.build RowLayout.codes RowLayout.codes_are_tokens RowLayout.decode RowLayout.keys RowLayout.lengths
        RowLayout.open RowLayout.options RowLayout.regions
        Spec.delayed Spec.differences Spec.from_json Spec.load_vocab Spec.merge Spec.of Spec.open Spec.plan
        Spec.save_vocab Spec.to_json Vocab.decode Vocab.encode Vocab.load Vocab.pieces Vocab.save
    """,
    "mlx_cot.audio.listening": "decode_codes wav_bytes",
    "mlx_cot.audio.pipeline": "prepare",
    "mlx_cot.codecs": """
        Codec PRESETS register_codec sound_codec SoundCodec.decode SoundCodec.default_levels SoundCodec.encode
        SoundCodec.encode_all SoundCodec.fingerprint
    """,
    "mlx_cot.corpus.rows": "dialogue_row speech_row",
    "mlx_cot.errors": "DataError",
    "mlx_cot.evaluation": "count_errors evaluate",
    "mlx_cot.layouts.options": "RowOptions",
    "mlx_cot.options": "option",
    "mlx_cot.text": "convert_char_to_pinyin list_str_to_idx list_str_to_tensor",
    "mlx_cot.training": """
        CodeEmbedding DepthModule LevelHeads Loss.mean PlanInjection ProsodyConditioning SpeakerConditioning.modulate
        code_loss combine cross_entropy dialogue_loss end_loss level_weights linear_cross_entropy residual_loss
        text_loss validate
    """,
    "mlx_cot.training.reporting": "WandbReporter",
    "mlx_cot.training.samples": "SampleWriter",
    "mlx_cot.utils": """
        convert_char_to_pinyin default divisible_by exists fetch_from_hub lens_to_mask list_str_to_idx
        list_str_to_tensor mask_from_frac_lengths mask_from_start_end_indices maybe_masked_mean pad_sequence
        pad_to_length
    """,
} | {
    f"mlx_cot.{command}": "main"
    for command in ("bench", "cache", "check", "evaluate", "export", "generate", "iterate", "prepare", "train")
}


@pytest.mark.parametrize("module_name", DOCUMENTED_NAMES)
def test_documented_names_exist(module_name):
    module = importlib.import_module(module_name)
    for name in DOCUMENTED_NAMES[module_name].split():
        assert operator.attrgetter(name)(module) is not None


def test_dotted_paths_in_the_docs_resolve():
    pages = "".join(page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    paths = set(re.findall(r"`(mlx_cot(?:\.[a-z_]\w*)(?:\.\w+)*)", pages))
    assert len(paths) > 5
    for path in paths:
        assert pkgutil.resolve_name(path) is not None
