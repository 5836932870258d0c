"""The process among its peers: devices, ranks and signals."""
