"""A file for each built-in family. They are written with public names alone, as a user's would be."""
