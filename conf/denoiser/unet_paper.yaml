# The published architecture at its published size, about 65M parameters.
name: unet
