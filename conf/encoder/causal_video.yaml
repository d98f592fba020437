# Causal 3-D convolutions over the observation history. An agent encodes each frame once.
name: causal_video
channels: [16, 32, 32, 32]
strides: [2, 2, 1, 1]
keypoints: 32
