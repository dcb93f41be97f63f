"""A recording outside the terminal: as a picture, or as a trace for Perfetto."""
