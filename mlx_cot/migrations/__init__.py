"""Readers for older formats of checkpoints and iterator states."""
