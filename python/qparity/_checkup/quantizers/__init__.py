"""Whether each quantizer is called, rounds, and passes a gradient."""
