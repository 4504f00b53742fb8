"""Variables, the stores that hold them, their names and the random stream."""
