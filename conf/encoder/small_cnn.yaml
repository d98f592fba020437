name: small_cnn
channels: [16, 32, 32, 32]
strides: [2, 2, 1, 1]
keypoints: 32
