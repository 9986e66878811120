"""Models that were trained on the device, in LiteRT. `make integration-litert` runs these."""
