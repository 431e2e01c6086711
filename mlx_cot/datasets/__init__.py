"""The `Dataset` interface, with its spec, batch contract, mixtures, splits and report."""
