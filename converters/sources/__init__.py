"""Reads checkpoints and adapters, from a folder or from the Hub."""
