# ResNet-50 from ImageNet, trained further at optimizer.pretrained_lr.
defaults:
  - resnet18
  - _self_

name: resnet50
pretrained: timm/resnet50.a1_in1k
