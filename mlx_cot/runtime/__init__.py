"""Infrastructure that every package shares: hashing, atomic files, downloads, memory, workers and progress."""
