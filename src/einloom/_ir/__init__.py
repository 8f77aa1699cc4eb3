"""The tensor IR: extents, types, values, graphs and the builder that makes them."""
