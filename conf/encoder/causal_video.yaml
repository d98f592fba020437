# Causal 3-D convolutions over the observation history. An agent encodes each frame once.
name: causal_video
