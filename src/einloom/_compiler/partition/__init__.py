"""From a graph to the part of it that this process's shards run, with the collectives that join them."""
