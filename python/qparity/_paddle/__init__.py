"""The Paddle front end of the judge of calls, for dygraph mode and static programs alike."""
