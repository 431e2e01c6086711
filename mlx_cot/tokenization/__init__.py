"""Text to token ids: tokenizers, the vocabulary, words, text normalization and sentence splitting."""
