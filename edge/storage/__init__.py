"""Reads and writes files for the runtime and the converter. Nothing here knows the bundle format."""
