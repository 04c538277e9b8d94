"""The `tflite` backend, which runs bundles on the older Interpreter of boards that LiteRT has no wheel for."""
