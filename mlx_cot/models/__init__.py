"""The model families, and loading, checkpointing, fine-tuning and exporting them. Layers are in `mlx_cot.nn`.

Axis letters in shapes: b batch, n positions, d hidden size, v classes, k codebook levels, w plan words.
"""
