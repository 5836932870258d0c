"""From a labelled dataset to shards, and from shards to augmented batches."""
