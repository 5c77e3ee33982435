"""Simulate what a server observes: load the audit's target, sample images and generate their requests."""
