"""The measurements of `mlx-cot bench`. They need no download and no input file."""
