"""Pixels and boxes: decoding, resizing, tiling and drawing, once for all stages."""
