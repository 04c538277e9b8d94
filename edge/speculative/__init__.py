"""Speculative decoding: drafters guess the next tokens, and a verifier checks them in one call of the model."""
