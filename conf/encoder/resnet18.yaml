name: resnet18
keypoints: 32
norm: group  # or batch
