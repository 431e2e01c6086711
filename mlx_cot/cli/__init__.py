"""The `mlx-cot` commands, one module each, with shared flag generation and error handling."""
