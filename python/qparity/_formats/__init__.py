"""Tells the low-bit formats of a model's quantizers, by what they make of their inputs."""
