"""Checkpoints that draft tokens for another model, and are converted with it."""

from converters import specs
from converters.checkpoint import Checkpoint


def with_drafter(spec: specs.Model, checkpoint: Checkpoint) -> specs.Model:
    raise checkpoint.config.refuse("model_type", "a drafter must be a Gemma 4 assistant or an EAGLE head")
