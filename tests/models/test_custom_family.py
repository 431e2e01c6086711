"""A family defined outside the package, with no backbone or KV cache, that uses only the model interface."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from runs import assert_same_losses
from support import require_module

import mlx_cot as cot
from mlx_cot.generation import sampling
from mlx_cot.layouts import registry as layout_registry
from mlx_cot.models import registry
from mlx_cot.models.base import GenerationConfig, ReasoningBlock, SpeechModel
from mlx_cot.models.config import ModelConfig
from mlx_cot.models.export import export_model
from mlx_cot.nn.backbone import SIZES
from mlx_cot.training import cross_entropy

# One frame for each letter, whose code is the letter's index.
ROWS = [{"prompt": text, "speech_tokens": ["abcd".index(c) for c in text]} for text in ("abcd", "dcb", "bad", "cab")]
OPTIONS = {"model": "tiny", "cooldown": 0, "warmup": 1, "batches": {"batch_size": 4}}


class LetterLayout(cot.RowLayout):
    name = "letters"

    def keys(self, spec):
        return {"codes": cot.Key(mx.int32, padding=-1, shape=(1,))}  # the built-in family accepts this key too

    def lengths(self, sizes, options):
        return sizes.frames

    def build(self, row, spec):
        weights = np.ones(len(row.codes))
        return {"input_ids": row.prompt, "labels": row.prompt, "loss_weights": weights, "codes": row.codes}

    def regions(self, row, spec):
        return np.full(row["attention_mask"].sum(), cot.Region.AUDIO)

    def codes(self, row, spec):
        return row["codes"]

    def decode(self, row, spec):
        mask = row["attention_mask"]
        return SimpleNamespace(prompt=spec.vocab.decode(row["input_ids"][mask]), codes=row["codes"][mask], plan=[])


@dataclass(frozen=True, kw_only=True)
class LetterConfig(ModelConfig):
    width: int


class LetterModel(SpeechModel):
    family = "letters"
    config_type = LetterConfig

    def __init__(self, config, spec):
        super().__init__(config, spec)
        self.embedding = nn.Embedding(len(spec.vocab), config.width)
        self.encoder = nn.Sequential(nn.Linear(config.width, config.width))
        self.output = nn.Linear(config.width, config.codebook_sizes[0])

    @classmethod
    def accepts(cls, spec):
        return spec.layout.name == "letters"

    @classmethod
    def create(cls, data, settings):
        return cls(LetterConfig(codebook_sizes=settings.codebook_sizes, width=SIZES[settings.name].width), data.spec)

    @property
    def hidden_size(self):
        return self.config.width

    @property
    def stacks(self):
        return {"encoder": self.encoder}

    @property
    def generation_config(self):
        return GenerationConfig(temperature=(0,), repetition_penalty=(1,))

    def __call__(self, ids):
        return self.output(self.encoder(self.embedding(ids)))

    def prepare_batch(self, batch, key=None):
        scale = 1.0 if key is None else np.random.default_rng(key.tolist()).uniform(0.5, 1.5)
        return batch | {"logit_scale": mx.array(scale)}

    def losses(self, batch, key=None):
        return {"codes": cross_entropy(self(batch["input_ids"]) * batch["logit_scale"], batch["codes"][..., 0])}

    def create_decoding_strategy(self, compile):
        return LetterStrategy(self)


@dataclass
class LetterSequence:
    ids: list
    rng: np.random.Generator
    steps: list = field(default_factory=list)
    reasoning_block: ReasoningBlock = field(default_factory=lambda: ReasoningBlock(reasoning="spelling"))
    stopped = True
    problem = None

    @property
    def final_frames(self):
        return np.array(self.steps, np.int32).reshape(-1, 1)

    @property
    def is_finished(self):
        return len(self.steps) == len(self.ids)


class LetterStrategy:
    def __init__(self, model):
        self.model = model

    def start_decoding(self, requests, config, seeds):
        sequences = [
            LetterSequence(self.model.spec.vocab.encode(request.text), np.random.default_rng(seed))
            for request, seed in zip(requests, seeds, strict=True)
        ]

        def step():
            active = [sequence for sequence in sequences if not sequence.is_finished]
            histories, rngs = [sequence.steps for sequence in active], [sequence.rng for sequence in active]
            sampler = sampling.make_frame_sampler(sampling.build_sampling_inputs(config, histories, rngs, 1), 0)
            codes = sampler(0, self.model(mx.array([sequence.ids[len(sequence.steps)] for sequence in active])))
            for sequence, code in zip(active, codes.tolist(), strict=True):
                sequence.steps.append([code])

        return SimpleNamespace(sequences=sequences, step=step)


@pytest.fixture
def data(monkeypatch):
    """Register the layout and the family for one test, and return the rows as a dataset."""
    monkeypatch.setattr(layout_registry, "_LAYOUTS", dict(layout_registry._LAYOUTS))
    monkeypatch.setattr(registry, "_FAMILIES", dict(registry._FAMILIES))
    cot.register_layout(LetterLayout())
    registry.register_family(LetterModel)
    return LetterLayout().open(ROWS, tokenizer="bytes")


def test_custom_family_trains_saves_loads_and_generates(data, tmp_path):
    cot.Trainer(data, tmp_path, steps=30, gradient_checkpointing=True, **OPTIONS).run()
    generator = cot.Generator.load(tmp_path)
    assert (type(generator.model), generator.model.config.width) == (LetterModel, 64)
    speeches = generator(["dab", "ca"])
    assert [speech.codes[:, 0].tolist() for speech in speeches] == [[3, 0, 1], [2, 0]]
    assert (speeches[0].reasoning, speeches[0].problem) == ("spelling", None)
    assert np.concatenate([chunk.codes for chunk in generator.stream("dab")]).tolist() == speeches[0].codes.tolist()
    with pytest.raises(ValueError, match="voice"):
        generator("a", voice=[[1]])


def test_resume_repeats_the_randomness_of_prepare_batch(data, tmp_path):
    cot.Trainer(data, tmp_path / "whole", steps=4, **OPTIONS).run()
    cot.Trainer(data, tmp_path / "resumed", steps=2, **OPTIONS).run()
    cot.Trainer(data, tmp_path / "resumed", steps=4, resume=True).run()
    assert_same_losses(tmp_path / "whole", tmp_path / "resumed")


def test_prepare_batch_gets_a_new_key_at_each_step(data, tmp_path, monkeypatch):
    keys, prepare_batch = [], LetterModel.prepare_batch

    def record_key(model, batch, key=None):
        keys.append(None if key is None else tuple(key.tolist()))
        return prepare_batch(model, batch, key)

    monkeypatch.setattr(LetterModel, "prepare_batch", record_key)
    cot.Trainer(data, tmp_path, steps=3, **OPTIONS).run()
    assert len(set(keys) - {None, (0, 0)}) == 3  # None is evaluation, and zeros are the memory planner's dry step


def test_custom_family_supports_lora_and_export(data, tmp_path):
    require_module("mlx_lm")
    cot.Trainer(data, tmp_path / "base", steps=1, **OPTIONS).run()
    options = OPTIONS | {"model": tmp_path / "base", "lora_rank": 2, "dtype": "float32"}
    model = cot.Trainer(data, tmp_path / "run", steps=2, **options).run()
    assert abs(model.encoder.layers[0].lora_b).max() > 0
    export_model(tmp_path / "run", tmp_path / "export")
    ids = mx.array(list(b"abcd"))
    np.testing.assert_allclose(cot.load_model(tmp_path / "export")(ids), model(ids), atol=1e-5)


def test_sequence_may_be_finished_before_the_first_step(data, tmp_path, monkeypatch):
    sequence = LetterSequence([0, 0], np.random.default_rng(0), steps=[[1], [2]])
    monkeypatch.setattr(LetterStrategy, "start_decoding", lambda *_: SimpleNamespace(sequences=[sequence]))
    generator = cot.Generator(cot.Trainer(data, tmp_path, **OPTIONS).model)
    assert [speech.codes.tolist() for speech in (generator("a"), *generator.stream("a"))] == [[[1], [2]]] * 2


def test_invalid_backbone_and_family_names_are_rejected(data, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="backbone='mamba2'"):
        cot.Trainer(data, tmp_path, backbone="mamba2", **OPTIONS)
    with pytest.raises(ValueError, match="family='dialogue'"):
        registry.register_family(type("Duplicate", (LetterModel,), {"family": "dialogue"}))
    cot.Trainer(data, tmp_path, steps=1, **OPTIONS).run()
    monkeypatch.delitem(registry._FAMILIES, "letters")
    with pytest.raises(ValueError, match="'letters'"):
        cot.load_model(tmp_path)
