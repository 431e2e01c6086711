"""Inference: `Generator`, and the decode loop, sampling and stopping from which families build their strategies."""
