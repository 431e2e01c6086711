"""Hashes that are stable across machines and releases. Saved iterator states and dataset splits depend on them."""

import json

import numpy as np
import xxhash


def compute_digest(*parts: object) -> str:
    """Return the XXH3-128 digest, as 32 hex digits, of a sequence of bytes, arrays and JSON values."""
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            part = np.ascontiguousarray(part).data
        raw = part if isinstance(part, bytes | memoryview) else json.dumps(part, sort_keys=True).encode()
        state.update(xxhash.xxh3_128_digest(raw))
    return state.hexdigest()


def hash_splitmix64(numbers: np.ndarray, *salt: object) -> np.ndarray:
    """Return a pseudorandom uint64 per number, seeded by `salt`. NumPy's generators are not stable across releases."""
    mixed = numbers.astype(np.uint64)
    mixed *= np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(int(compute_digest(*salt)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    mixed ^= mixed >> np.uint64(31)
    return mixed


def hash_to_uniform(numbers: np.ndarray, *salt: object) -> np.ndarray:
    """Return a pseudorandom float in [0, 1) per number, seeded by `salt`."""
    return (hash_splitmix64(numbers, *salt) >> np.uint64(11)) * 2.0**-53
