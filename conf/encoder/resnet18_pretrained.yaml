# ResNet-18 from ImageNet, trained further at optimizer.pretrained_lr.
name: resnet18
pretrained: timm/resnet18.a1_in1k
