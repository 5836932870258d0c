"""A list of layer specs, and the module that runs it."""
