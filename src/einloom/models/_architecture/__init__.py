"""What families are built from: the stacks of blocks that they fill in, and the layers that they share."""
