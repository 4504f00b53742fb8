"""Reports: estimates for the modelled IPU, measurements of this machine, and the event trace."""

from ipu_ops.profiling.measuring import measure

__all__ = ["measure"]
