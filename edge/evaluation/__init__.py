"""Measures an engine."""
