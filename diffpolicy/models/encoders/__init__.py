"""Camera encoders, and the module that joins their features with the vector observations."""
