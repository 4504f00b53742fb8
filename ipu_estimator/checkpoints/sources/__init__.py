"""Reads weights from checkpoints, safetensors files, Orbax trees and dicts, as lazy arrays."""
