"""Sees inside torch.compile, and leaves the compiled program as it is."""
