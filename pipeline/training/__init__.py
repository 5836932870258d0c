"""The step, the loop and the state that they change."""
