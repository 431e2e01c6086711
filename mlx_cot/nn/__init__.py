"""Reusable layers: backbones, caches, embeddings, conditioning, heads and losses.

Axis letters in shapes: b batch, n positions, d hidden size, v classes, k codebook levels, w plan words, f frames.
"""
