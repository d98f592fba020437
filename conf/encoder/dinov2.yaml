# Keypoints learnt on DINOv2's patch features. Needs the `pretrained` extra.
name: dinov2
pretrained: facebook/dinov2-small  # on the Hugging Face Hub, or a folder that transformers saved
freeze: true  # false trains it further at optimizer.pretrained_lr
keypoints: 32
width: 384  # dinov2-base: 768, 12, 12. dinov2-large: 1024, 24, 16
depth: 12
heads: 6
