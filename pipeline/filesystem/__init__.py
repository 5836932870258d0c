"""Atomic writes, limited reads, locks and URLs."""
