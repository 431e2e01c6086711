"""Our model in PyTorch, trained as the original is: one row a batch, with accumulation, and all logits at once.

    python torch_training.py CORPUS.jsonl SIZE BACKBONE STEPS

The backbones are those of transformers. A step takes about as many positions as ours. Prints each step's metrics.
"""

import json
import resource
import sys
import time

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy

import mlx_cot as cot
from mlx_cot.nn.backbone import SIZES, make_backbone_config

TOKENS_PER_STEP = 1800


def make_backbone(kind, size, vocab_size):
    config = make_backbone_config(kind, size, vocab_size)
    if kind == "transformer":
        return transformers.LlamaModel(transformers.LlamaConfig(**config))
    return transformers.Mamba2Model(transformers.Mamba2Config(**config, n_groups=1, chunk_size=64))


class Model(nn.Module):
    """The frame model without plan and speaker conditioning, which cost little."""

    def __init__(self, kind, size, vocab_size, codebook_sizes):
        super().__init__()
        width = size.depth_width
        self.backbone = make_backbone(kind, size, vocab_size)
        self.codes = nn.ModuleList(nn.Embedding(count + 1, size.width) for count in codebook_sizes)
        self.projection = nn.Linear(size.width, width, bias=False)
        self.depth_embeddings = nn.ModuleList(nn.Embedding(count, width) for count in codebook_sizes[:-1])
        layer = nn.TransformerEncoderLayer(width, width // 64, 2 * width, 0, batch_first=True, norm_first=True)
        self.depth = nn.TransformerEncoder(layer, size.depth_layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.outputs = nn.ModuleList(nn.Linear(width, count, bias=False) for count in codebook_sizes)

    def forward(self, ids, codes, labels, weights):
        tokens = self.backbone.get_input_embeddings()
        x = tokens(ids) + sum(table(codes[:, level] + 1) for level, table in enumerate(self.codes))
        hidden = self.backbone(inputs_embeds=x[None], use_cache=False).last_hidden_state[0, :-1]
        token_losses = cross_entropy(hidden @ tokens.weight.T, labels[1:], reduction="none")
        loss = (token_losses * weights[1:]).sum() / weights.sum()

        is_frame = codes[1:, 0] >= 0
        context, frames = self.projection(hidden[is_frame]), codes[1:][is_frame]
        steps = [context] + [context + table(frames[:, level]) for level, table in enumerate(self.depth_embeddings)]
        mask = nn.Transformer.generate_square_subsequent_mask(len(steps))
        states = self.depth(torch.stack(steps, dim=1), mask, is_causal=True)
        for level, output in enumerate(self.outputs):
            loss = loss + cross_entropy(output(states[:, level]), frames[:, level])
        return loss


def main(corpus, size, kind, steps):
    data = cot.FrameDataset(corpus, codec="fish", cot_mode="full")
    model = Model(kind, SIZES[size], len(data.vocab), data.codebook_sizes)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    order = iter(np.random.default_rng(0).permutation(len(data)).tolist())
    for _ in range(int(steps)):
        started, tokens = time.perf_counter(), 0
        while tokens < TOKENS_PER_STEP:
            row = {name: torch.from_numpy(np.array(array)) for name, array in data[next(order)].items()}
            model(row["input_ids"].long(), row["codes"].long(), row["labels"].long(), row["loss_weights"]).backward()
            tokens += len(row["input_ids"])
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        speed = tokens / (time.perf_counter() - started)
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # on Linux; all of the process
        print(json.dumps({"tokens": tokens, "tokens_per_second": speed, "peak_memory_bytes": resident}))


if __name__ == "__main__":
    main(*sys.argv[1:])
