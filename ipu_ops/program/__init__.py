"""Device code: variables, loops, collectives and gradients, and the tracing that records them."""
