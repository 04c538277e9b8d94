"""llama.cpp's GGUF files, presented to the families as the Hugging Face checkpoints that they were made from.

checkpoint.py is the one to read first. A new architecture is an entry in architectures.py.
"""
