"""The estimators, their specs and configuration, and the engine that runs them."""
