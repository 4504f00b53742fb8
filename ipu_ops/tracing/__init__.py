"""Records device code as equations: frames, cells, control flow, collectives and checks."""
