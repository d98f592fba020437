job: 0  # all that Hydra's launchers see of a sweep's job: its number
