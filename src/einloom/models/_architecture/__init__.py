"""A family with its sizes: what it is found to consist of, and its code as functions of the weights."""
