"""Google's LiteRT-LM as a runtime: the engine that phones run, driven as a careful app would drive it."""
