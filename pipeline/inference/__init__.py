"""From pixels to boxes."""
