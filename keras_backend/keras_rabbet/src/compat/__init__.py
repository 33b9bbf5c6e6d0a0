"""Changes to Keras and KerasHub themselves, where they have no hook."""
