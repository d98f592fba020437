# The UNet or the MLP, whichever suits the actions.
name: auto
