"""Judging a bundle: what it holds, whether it is right, and how fast it runs."""
