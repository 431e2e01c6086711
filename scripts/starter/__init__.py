"""The stages of scripts/build_starter.py."""
