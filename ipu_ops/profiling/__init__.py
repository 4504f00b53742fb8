"""Reports: estimates for the modelled IPU, measurements of this machine, and the event trace."""
