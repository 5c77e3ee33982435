"""Migrate the files of previous releases as they are read, so that all other code handles one format.

There is one module for each type of file.
"""
