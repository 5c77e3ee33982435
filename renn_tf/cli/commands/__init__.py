"""One module for each subcommand, named after it, with a function `command`.

These modules import heavy libraries inside `command` only, so that `renn --help` stays fast.
"""
