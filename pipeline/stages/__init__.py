"""One module per command. Stages build objects from settings and meet only through files."""
