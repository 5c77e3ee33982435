"""Read CSV and text files that map image files to labels."""
