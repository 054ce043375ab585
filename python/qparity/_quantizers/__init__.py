"""Holds quantizers to the referee, and feeds them what real data seldom holds."""
