# ResNet-50 from ImageNet, trained further at optimizer.pretrained_lr.
name: resnet50
pretrained: timm/resnet50.a1_in1k
