name: wandb
project: diffpolicy
entity: null
mode: null  # online or offline; null leaves it to WANDB_MODE
