"""One module for each command. A command reads its arguments, calls the library and prints the outcome."""
