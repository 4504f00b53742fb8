"""Reads a model directory, and shows it. Its run may be alive, or may have crashed."""
