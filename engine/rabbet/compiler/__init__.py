"""From a graph to a plan, by the stages that pipeline.py lists."""
