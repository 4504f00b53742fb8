"""Configuration: how many IPUs there are, and which JAX devices host them."""
