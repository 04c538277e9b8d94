"""Whole graphs, built from specs and layers. `model.build` makes all those of a model."""
