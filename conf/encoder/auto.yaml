# A pretrained ResNet-18 on a CUDA GPU, and causal_video elsewhere.
name: auto
