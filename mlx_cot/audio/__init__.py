"""Corpus preparation from audio, and decoding of codes to audio. Requires the `audio` extra."""
