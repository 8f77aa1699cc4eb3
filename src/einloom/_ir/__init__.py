"""The tensor IR: dtypes, extents, values, programs and the builder that makes them."""
