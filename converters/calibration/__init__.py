"""Rounds a decoder to int4 by what its layers see on some text."""

from converters.calibration.procedure import calibrate

__all__ = ["calibrate"]
