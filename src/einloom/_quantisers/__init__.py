"""From float weights to block formats."""
