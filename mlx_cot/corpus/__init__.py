"""Parse corpus files into validated, tokenized, memory-mapped columns."""
