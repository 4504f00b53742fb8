"""Variables, the stores that hold them, their names, and the source of random keys."""
