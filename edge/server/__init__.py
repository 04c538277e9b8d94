"""The OpenAI-compatible server behind `edge serve`. Its routes are public, and its Python names are not."""
