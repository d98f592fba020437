# causal_video, unless a setting is given that only the pretrained ResNet-18 has.
name: auto
