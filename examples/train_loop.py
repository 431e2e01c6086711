"""A training loop of your own, with mx.compile, gradient accumulation, a checkpoint and exact resume.

python examples/train_loop.py CHECKPOINT.safetensors STEPS; run it again with more STEPS to resume.
"""

import json
import sys
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optimizers
from mlx.utils import tree_flatten, tree_map, tree_unflatten

import mlx_cot as cot
from mlx_cot import training

MICRO_BATCHES, SAVE_EVERY = 2, 50


class Model(nn.Module):
    def __init__(self, spec, width=32):
        super().__init__()
        self.tokens = nn.Embedding(len(spec.vocab), width)
        self.codes = training.CodeEmbedding(width, spec.codebook_sizes)
        self.backbone = nn.TransformerEncoder(1, width, num_heads=2, dropout=0.1)
        self.heads = training.LevelHeads(width, spec.codebook_sizes)

    def __call__(self, batch):
        hidden = self.backbone(self.tokens(batch["input_ids"]) + self.codes(batch["codes"]), "causal")
        return training.text_loss(hidden, self.tokens.weight, batch) + training.code_loss(hidden, self.heads, batch)


def train(checkpoint: Path, step_count: int) -> None:
    data = cot.FrameDataset(cot.SAMPLE, tokenizer="bytes", levels=2, aligned=False, cot_mode="none")
    batches = cot.iterate_batches(data, batch_size=2, max_shapes=2, epochs=None)  # one compiled graph for each shape
    mx.random.seed(0)
    model, optimizer = Model(data.spec), optimizers.AdamW(3e-3)
    optimizer.init(model.trainable_parameters())
    if checkpoint.exists():
        arrays, metadata = mx.load(str(checkpoint), return_metadata=True)
        saved = tree_unflatten(list(arrays.items()))
        model.update(saved["model"])
        optimizer.state = saved["optimizer"]
        batches.load_state_dict(json.loads(metadata["batches"]))

    def compute_loss(batch, step_counts):
        """Divide by the whole step's target counts, so that the gradients add up to those of one large batch."""
        return training.Loss(model(batch).sums, step_counts).mean()

    state = [model.state, mx.random.state]

    @partial(mx.compile, inputs=state, outputs=state)
    def compute_gradients(batch, step_counts):
        return nn.value_and_grad(model, compute_loss)(batch, step_counts)

    for step in range(optimizer.step.item() + 1, step_count + 1):
        mx.random.seed(step)  # dropout then depends on the step alone, and needs no saved state
        micro_batches = [next(batches) for _ in range(MICRO_BATCHES)]
        step_counts = training.combine(map(model, micro_batches)).counts  # lazy: the forward pass is not evaluated
        total = None
        for batch in micro_batches:
            result = compute_gradients(batch, step_counts)
            total = result if total is None else tree_map(mx.add, total, result)
            mx.eval(total)  # frees this micro-batch's activations
        loss, gradients = total
        optimizer.update(model, optimizers.clip_grad_norm(gradients, 1.0)[0])
        mx.eval(model.state, optimizer.state)
        print(f"step {step}: loss {loss.item():.4f}")

        if step % SAVE_EVERY == 0 or step == step_count:
            arrays = dict(tree_flatten({"model": model.parameters(), "optimizer": optimizer.state}))
            temporary = checkpoint.with_suffix(".partial.safetensors")
            mx.save_safetensors(str(temporary), arrays, {"batches": json.dumps(batches.state_dict())})
            temporary.replace(checkpoint)  # atomic, so a killed process keeps the previous checkpoint


if __name__ == "__main__":
    train(Path(sys.argv[1]), int(sys.argv[2]))
