"""Evaluation holds one speech model or the ASR model at a time."""

import gc
import weakref

from mlx_cot.evaluation import evaluate
from mlx_cot.models import fingerprint


def test_each_model_is_freed_before_the_next_one_runs(tone_run, fake_asr, monkeypatch):
    loaded_models, events = weakref.WeakValueDictionary(), []

    def record_event(name, function, get_model=lambda model: model):
        def call(model, *arguments):
            loaded_models[id(model)] = get_model(model)
            events.append((name, len(loaded_models)))
            return function(model, *arguments)

        return call

    monkeypatch.setattr(
        fingerprint, "evaluate_weights", record_event("tts", fingerprint.evaluate_weights, lambda m: m.backbone)
    )
    monkeypatch.setattr(fake_asr, "transcribe_batch", record_event("asr", fake_asr.transcribe_batch))
    monkeypatch.setattr(fingerprint.mx, "compile", lambda function, **_: function)
    gc.disable()
    try:
        evaluate([tone_run, tone_run], limit=1, adherence=False, sampling={"max_frames": 2})
    finally:
        gc.enable()
    assert [name for name, _ in events].count("tts") == 2
    assert set(events) == {("tts", 1), ("asr", 1)}
