"""`ds.Remote`: a step on another server, called over the Open Inference Protocol."""
