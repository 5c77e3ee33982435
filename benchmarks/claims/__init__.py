"""Evaluate the claims of the papers and of this project's manual, with fixed rules on stored results."""
