name: mlp
horizon: ${policy.horizon}
