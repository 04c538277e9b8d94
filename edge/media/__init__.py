"""Decodes pictures and clips, prepares them for an encoder, and writes sound files."""
