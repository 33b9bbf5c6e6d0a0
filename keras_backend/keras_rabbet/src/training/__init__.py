"""What `fit`, `evaluate` and `predict` are made of: batches, building and steps."""
