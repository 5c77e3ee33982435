"""Conversion, quantization and compatibility checks of the LiteRT files that run on the device."""
