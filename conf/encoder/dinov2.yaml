# Keypoints learnt on DINOv2's patch features. Needs the `pretrained` extra.
name: dinov2
