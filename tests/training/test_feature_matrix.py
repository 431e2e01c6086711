"""Every valid pair of feature values, through train, resume, export and generate."""

import json
import shutil
from functools import cache
from itertools import combinations, product
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import pytest
from graphs import enable_bounds_checks, find_zero_size_primitives
from mlx.utils import tree_flatten, tree_map
from releases import load_checkpoint_tool
from rows import make_word
from runs import assert_same_losses
from support import require_module, require_shared

import mlx_cot as cot
from mlx_cot.models.checkpoints import Checkpoint
from mlx_cot.models.export import export_model
from mlx_cot.models.language_models import read_language_model_config
from mlx_cot.models.loading import load_checkpoint_model
from mlx_cot.nn.backbone import Backbone


class Case(NamedTuple):
    family: str  # the origin of the initial weights
    backbone: str
    layout: str
    lora: bool
    quantized: bool  # 4 bits with LoRA; otherwise 8 bits, with a frozen backbone
    new_speakers: bool  # the corpus has a speaker that the initial weights lack
    new_tokens: bool  # the corpus has tokens that the initial weights lack
    padding_rows: bool

    def __str__(self):
        return "-".join([*self[:3], *(name for name in self._fields[3:] if getattr(self, name))])

    @property
    def bits(self):
        return (4 if self.lora else 8) if self.quantized else None


BACKBONES_BY_FAMILY = {
    "scratch": ("llama", "mamba2", "duration"),
    "run": ("llama", "mamba2", "duration"),
    "language_model": ("llama", "mamba2", "gpt_neox", "qwen2", "qwen3"),
    "mamba_cot": ("mamba2", "gpt_neox", "hybrid"),
    "moss": ("qwen3",),
}
RELEASE_LAYOUTS = {"mamba_cot": "aligned", "moss": "dialogue"}
MAMBA_COT_RELEASES = {"mamba2": "mamba-cot-pure", "gpt_neox": "mamba-cot-transformer", "hybrid": "mamba-cot-hybrid"}
DIALOGUE_MARKUP = ["<|im_start|>", "<|im_end|>", "<|audio_pad|>", "<|text_pad|>"]
FEATURE_VALUES = Case(
    family=tuple(BACKBONES_BY_FAMILY),
    backbone=("llama", "mamba2", "gpt_neox", "qwen2", "qwen3", "hybrid", "duration"),
    layout=("flat", "aligned", "delay", "dialogue"),
    lora=(True, False),
    quantized=(True, False),
    new_speakers=(True, False),
    new_tokens=(True, False),
    padding_rows=(True, False),
)
REGRESSION_CASES = [  # LoRA with a new speaker, whose embedding lookup once read out of bounds
    Case("run", "llama", "aligned", True, False, True, True, True),
    Case("mamba_cot", "hybrid", "aligned", True, False, True, False, True),
]


def is_valid(case):
    return (
        case.backbone in BACKBONES_BY_FAMILY[case.family]
        and case.layout == RELEASE_LAYOUTS.get(case.family, case.layout)
        and (case.backbone != "duration" or case.layout == "aligned")
        and not (case.family == "scratch" and (case.lora or case.quantized))  # no stored weights to freeze
        and not (case.layout == "dialogue" and case.new_speakers)  # reference audio replaces the speaker table
        # A language model always gains control tokens, and a pretrained TTS model has a fixed vocabulary.
        and (case.family == "run" or case.new_tokens == (case.family == "language_model"))
    )


def list_pairs(case):
    return set(combinations(case._asdict().items(), 2))


def select_cases(candidates):
    """Add the candidate that covers most of the remaining pairs, until none remains."""
    pairs_by_case = {case: list_pairs(case) for case in candidates}
    cases = list(REGRESSION_CASES)
    remaining_pairs = set().union(*pairs_by_case.values()).difference(*map(list_pairs, cases))
    while remaining_pairs:
        cases.append(max(candidates, key=lambda case: len(pairs_by_case[case] & remaining_pairs)))
        remaining_pairs -= pairs_by_case[cases[-1]]
    return cases


VALID_CASES = list(filter(is_valid, map(Case._make, product(*FEATURE_VALUES))))
CASES = select_cases(VALID_CASES)


def test_cases_cover_every_valid_pair():
    assert all(map(is_valid, CASES))
    assert [set(values) for values in zip(*CASES, strict=True)] == [set(values) for values in FEATURE_VALUES]
    for first, second in combinations(range(len(Case._fields)), 2):
        assert {(case[first], case[second]) for case in CASES} == {(case[first], case[second]) for case in VALID_CASES}


def make_rows(layout, texts, speakers, level_count=3):
    rng, rows = np.random.default_rng(0), []
    for text, speaker in zip(texts, speakers, strict=False):
        codes = rng.integers(16, size=(level_count, 5))
        codes[:, 0] = 15  # every corpus implies the same codebook sizes
        if layout == "dialogue":
            turn = {"role": "assistant", "text": text, "audio_codes": codes.T.tolist()}
            rows.append({"conversations": [turn], "ref_audio_codes": codes.T[:2].tolist()})
        else:
            first_level, *residual_levels = codes.tolist()
            row = {"prompt": text, "speech_tokens": first_level, "residual_codes": residual_levels}
            rows.append(row | {"plan": [make_word(), make_word()], "pace": "slow", "reasoning": "a"} | speaker)
    return rows


def open_dataset(layout, rows, tokenizer):
    if layout == "dialogue":
        return cot.DialogueDataset(rows, tokenizer=tokenizer, channels=3, tts_system_prompt="", delay_tokens_len=2)
    vocab = cot.Vocab(tokenizer, 16)
    if layout == "flat":
        return cot.FlatDataset(rows, tokenizer=vocab)
    return cot.FrameDataset(rows, tokenizer=vocab, aligned=layout == "aligned")


def get_scratch_options(backbone):
    return {"model": "tiny", "backbone": "transformer" if backbone == "llama" else backbone}


@pytest.fixture(scope="module")
def get_base_run(tmp_path_factory):
    @cache
    def train_base_run(backbone, layout):
        directory = tmp_path_factory.mktemp("base")
        data = open_dataset(layout, make_rows(layout, ["a b", "b a"], [{"speaker": "ann"}, {"speaker": "bo"}]), "bytes")
        cot.Trainer(data, directory, steps=2, warmup=1, compile=False, **get_scratch_options(backbone)).run()
        return directory

    return train_base_run


def write_byte_tokenizer(directory):
    backend = cot.Vocab("bytes").tokenizer.make_backend()
    tokenizer = require_module("transformers").PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.add_tokens(DIALOGUE_MARKUP, special_tokens=True)  # a language model has no embedding for these
    tokenizer.save_pretrained(directory)


@pytest.fixture(scope="module")
def get_moss_release(tmp_path_factory):
    @cache
    def write_moss_release():
        """With a byte tokenizer, which loads much faster than the real one."""
        directory = tmp_path_factory.mktemp("moss")
        description = json.loads(require_shared("data/checkpoints/moss-realtime.json").read_bytes())
        config = description["files"]["config.json"]
        del config["reference_audio_pad"], config["text_pad"]
        config["language_config"]["vocab_size"] = 260
        for name in ("embed_tokens.0.weight", "language_model.embed_tokens.weight"):
            description["tensors"][name]["shape"][0] = 260
        tensors = load_checkpoint_tool()["make_tensors"](description)
        mx.save_safetensors(str(directory / "model.safetensors"), tree_map(mx.array, tensors))
        (directory / "config.json").write_text(json.dumps(config))
        write_byte_tokenizer(directory)
        return directory

    return write_moss_release


@pytest.fixture(scope="module")
def get_language_model(tmp_path_factory):
    @cache
    def write_language_model(backbone):
        directory, tokenizer = tmp_path_factory.mktemp(backbone), cot.Vocab("bytes").tokenizer
        config = {"model_type": backbone, "vocab_size": tokenizer.size, "hidden_size": 64, "num_hidden_layers": 1}
        if backbone == "mamba2":
            config |= {"num_heads": 2, "head_dim": 64, "state_size": 32, "n_groups": 1}
        else:
            config |= {"intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
        config["tie_word_embeddings"] = backbone in ("mamba2", "qwen3")
        (directory / "config.json").write_text(json.dumps(config))
        mx.random.seed(0)
        parameters = tree_flatten(Backbone(read_language_model_config(directory, tokenizer.size)).parameters())
        weights = {name: array + 0.02 * mx.random.normal(array.shape) for name, array in parameters}
        mx.save_safetensors(str(directory / "model.safetensors"), weights)
        write_byte_tokenizer(directory)
        return directory

    return write_language_model


@pytest.fixture
def prepare_case(get_base_run, get_language_model, get_moss_release, release):
    def prepare(case):
        """The rows, their dataset, and the Trainer's options."""
        require_module("mlx_lm")
        known_speaker = {"speaker": "bo"} if case.family == "run" or case.new_speakers else {}
        if case.family == "mamba_cot":
            known_speaker = {"speaker_id": 7}
        speakers = [known_speaker, {"speaker": "cy"} if case.new_speakers else known_speaker, known_speaker, {}]
        texts = ["a b", "x y" if case.new_tokens else "b a", "b b", "a a"][: 3 if case.padding_rows else 4]
        rows = make_rows(case.layout, texts, speakers, {"mamba_cot": 10, "moss": 16}.get(case.family, 3))
        if case.family == "scratch":
            return rows, open_dataset(case.layout, rows, "bytes"), get_scratch_options(case.backbone)
        if case.family == "language_model":
            base = get_language_model(case.backbone)
            data = open_dataset(case.layout, rows, str(base))
        elif case.family == "moss":
            base = get_moss_release()
            data = cot.load_model(base, lazy=True).dataset(rows, tts_system_prompt="")  # the export must keep this
        else:
            is_run = case.family == "run"
            base = get_base_run(case.backbone, case.layout) if is_run else release(MAMBA_COT_RELEASES[case.backbone])[1]
            data = cot.load_model(base, lazy=True).dataset(rows)
        freeze = ["backbone"] if case.quantized and not case.lora else []
        return rows, data, {"model": str(base), "lora_rank": 4 * case.lora, "quantize": case.bits, "freeze": freeze}

    return prepare


def get_parameters(model):
    return dict(tree_flatten(model.parameters()))


def compute_losses(model, batch):
    return {name: float(loss.mean()) for name, loss in model.losses(model.prepare_batch(batch)).items()}


def compute_relative_error(actual, expected):
    return float(mx.linalg.norm(actual - expected) / mx.linalg.norm(expected))


def generate_codes(model, case, rows):
    """Greedy codes for the first two rows' texts and speakers, checked against the codebook sizes."""
    if case.layout == "dialogue":
        requests = [{"text": row["conversations"][0]["text"], "voice": row["ref_audio_codes"]} for row in rows[:2]]
    else:
        requests = [{"text": row["prompt"], "speaker": row.get("speaker", row.get("speaker_id"))} for row in rows[:2]]
        conditioning = {"reasoning": "a"} | ({} if case.layout == "flat" else {"pace": "slow", "plan": rows[0]["plan"]})
        requests = [request | conditioning for request in requests]
    speeches = cot.Generator(model, compile=False)(requests, temperature=0, max_frames=2)
    for speech in speeches:
        assert len(speech.codes)
        assert ((speech.codes >= 0) & (speech.codes < model.code_counts)).all()
    return [speech.codes.tolist() for speech in speeches]


@pytest.mark.filterwarnings("ignore:the model", "ignore:the plan is longer")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_train_resume_export_and_generate(case, prepare_case, tmp_path, monkeypatch):
    enable_bounds_checks(monkeypatch)
    rows, data, options = prepare_case(case)
    options |= {"steps": 2, "warmup": 1, "learning_rate": 0.01, "weight_decay": 0, "compile": False}
    options["batches"] = {"batch_size": 2}
    run, resumed_run, export = tmp_path / "run", tmp_path / "resumed", tmp_path / "export"

    # Train. The copy is what a process leaves that is killed before it saves step 2.
    trainer = cot.Trainer(data, run, **options)
    initial_parameters = {name: mx.array(array) for name, array in get_parameters(trainer.model).items()}
    model = trainer.run(report=lambda record: record["step"] == 2 and shutil.copytree(run, resumed_run))
    parameters, trainable = get_parameters(model), dict(tree_flatten(model.trainable_parameters()))
    changed = {name for name, array in parameters.items() if not mx.array_equal(array, initial_parameters[name])}
    assert changed == trainable.keys()
    assert any("lora_a" in name for name in parameters) == case.lora
    assert {module.bits for module in model.modules() if "scales" in module} == {case.bits} - {None}
    assert ("cy" in model.spec.speakers.values()) == case.new_speakers
    if case.new_tokens and case.backbone == "duration":
        assert set(map(ord, "abxy")) <= set(model.config.symbols)
    elif case.new_tokens:
        token_rows = model.backbone.map_token_ids(mx.array(model.spec.vocab.encode("abxy"))).tolist()
        assert len(set(token_rows) - {0}) == 4  # row 0 is the unknown token

    batch = min(cot.iterate_batches(trainer.data, batch_size=2), key=lambda batch: batch["row_ids"].min().item())
    assert (-1 in batch["row_ids"].tolist()) == case.padding_rows
    assert find_zero_size_primitives(model, batch) == []  # MLX's compiled Metal kernels do not guard against these
    real_rows = trainer.data.collate([index for index in batch["row_ids"].tolist() if index >= 0])
    assert compute_losses(model, batch) == pytest.approx(compute_losses(model, real_rows), rel=1e-3)

    # A row of weight 2 counts as two rows in every loss term, and a row of weight 0 as none.
    weighted_rows = trainer.data.select(range(3)).with_row_weights([2, 0, 1]).collate(range(3))
    expected_losses = compute_losses(model, trainer.data.collate([0, 0, 2]))
    assert compute_losses(model, weighted_rows) == pytest.approx(expected_losses, rel=1e-3)

    # Resume.
    resumed_model = cot.Trainer(data, resumed_run, resume=True, **options).run()
    assert_same_losses(resumed_run, run)
    for name, array in tree_flatten(resumed_model.trainable_parameters()):
        assert compute_relative_error(array, trainable[name]) < 1e-3, name

    # Reload. Training with frozen weights rounds its matrix products to bfloat16.
    batch, loaded_model = trainer.data.collate([0, 1]), cot.load_model(run)
    assert compute_relative_error(loaded_model(batch), model(batch)) < 1e-2

    # Export. It merges into the base at its stored precision, not into the bfloat16 or quantized copy.
    export_model(run, export)
    exported_model, unrounded_model = (
        cot.load_model(export),
        load_checkpoint_model(Checkpoint(run), exact_base=True).eval(),
    )
    exported_batch = exported_model.dataset(rows).collate([0, 1])
    exported_states = exported_model(exported_batch)
    assert compute_relative_error(exported_states, unrounded_model(batch)) < 1e-4
    assert compute_relative_error(exported_states, loaded_model(batch)) < (0.4 if case.bits == 4 else 0.03)
    expected_losses = compute_losses(unrounded_model, batch)
    assert compute_losses(exported_model, exported_batch) == pytest.approx(expected_losses, rel=1e-4)

    # Generate.
    generate_codes(loaded_model, case, rows)
    assert generate_codes(exported_model, case, rows) == generate_codes(unrounded_model, case, rows)
