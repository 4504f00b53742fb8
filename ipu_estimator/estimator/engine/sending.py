from ipu_estimator.estimator.step_results import checked_predictions, only_output

__all__ = ["checked_predictions", "only_output"]
