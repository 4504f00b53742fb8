"""Running a model on the runtime."""
