"""From a traced graph to a plan of steps, for any device. `pipeline.py` has every stage, in order."""
