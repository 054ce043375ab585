"""What qparity.Recorder does in a step: it takes tensors, and may follow and judge a dump's."""
