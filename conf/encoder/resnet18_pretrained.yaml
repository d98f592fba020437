# ResNet-18 from ImageNet, trained further at optimizer.pretrained_lr.
defaults:
  - resnet18
  - _self_

pretrained: timm/resnet18.a1_in1k
