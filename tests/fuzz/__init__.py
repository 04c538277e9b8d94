"""Fuzzers, a module for each target.

A target's `prepare` makes samples in a folder, and returns a function that tries one random damage. That function may
raise an EdgeError. Anything else, a crash or a hang is a fault.
"""
