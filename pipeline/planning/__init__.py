"""From a config and a dataset to everything that is settled before a run's first step."""
