"""Render and save an audit's report, and the comparison of several audits."""
