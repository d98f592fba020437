name: resnet18
keypoints: 32  # null: the mean of the last map instead
norm: auto  # group, batch, or frozen (BatchNorm with fixed statistics). auto: frozen if pretrained, else group
pretrained: null  # a timm model on the Hugging Face Hub, or a folder with its model.safetensors
freeze: false  # true trains the keypoints alone
