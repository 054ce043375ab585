"""A candidate that torch.distributed spreads over several processes, against a plain reference."""
