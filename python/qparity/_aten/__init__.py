"""All that knows PyTorch's ATen calls. Importing any of it imports PyTorch."""
