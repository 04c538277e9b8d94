"""From logits to replies: the scheduler that steps them, the sampler, and the text that the tokens become."""
