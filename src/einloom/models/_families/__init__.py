"""A file for each family of models, written in the public language on the parts in `_architecture`."""
