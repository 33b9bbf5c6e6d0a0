"""`keras.ops.image`. Keras looks this module up, though Rabbet has none of its ops."""
