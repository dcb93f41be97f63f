"""Two larger exercises. They need only torch."""
