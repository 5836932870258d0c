"""What a command does to its own process: signals, log handlers, the allocator and the exit status.

The library never imports this package, so it leaves a caller's process alone.
"""
