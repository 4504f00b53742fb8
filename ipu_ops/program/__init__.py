"""`Program`, and what users call to make one: `compile`, `function`, loops and gradients."""
