"""Typer options that several subcommands share, and the functions that parse their values."""
