"""qparity.checkup: one model, held to sides that are built from it."""
