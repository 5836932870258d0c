"""The description of a network, and the modules that run it."""
