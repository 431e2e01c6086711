"""Sequence formats: one module per layout, and the code that they share."""
