"""Turns messages, with their pictures and clips, into one sequence of token ids and slots for embeddings."""
