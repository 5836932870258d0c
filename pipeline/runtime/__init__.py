"""What the code runs on: devices, ranks, threads and the terminal."""
