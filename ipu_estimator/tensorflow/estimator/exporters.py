"""TensorFlow's exporters, which are those of the JAX estimators."""

from ipu_estimator.estimator.exporters import BestExporter, Exporter, FinalExporter, LatestExporter

__all__ = ["BestExporter", "Exporter", "FinalExporter", "LatestExporter"]
