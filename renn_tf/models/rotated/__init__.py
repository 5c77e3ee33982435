"""`RotatedModel`, with the critic and the counterpart generator that it trains."""
