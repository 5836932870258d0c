"""Readers that turn a dataset on disk into records."""
