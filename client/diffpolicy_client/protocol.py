"""What diffpolicy adds to openpi's protocol: optional keys of a request, beside the observations."""

FORMAT_VERSION = 1
API_KEY_VARIABLE = "DIFFPOLICY_API_KEY"

PREFIX = "diffpolicy/"
RESET = PREFIX + "reset"
SEED = PREFIX + "seed"
STEPS = PREFIX + "steps"
COMMITTED = PREFIX + "committed"
LATENCY = PREFIX + "latency"
LAST_ACTION = PREFIX + "last_action"
PREVIOUS_ACTION = "previous_action"
"""Beside the observations, if the metadata has it true: the command sent just before each one, or NaN for none."""

CONTROLS = {
    RESET: "true: start an episode, with no history and fresh noise; it may be sent without observations",
    SEED: "with a reset: the seed of the noise, in place of the server's",
    STEPS: "how many actions to return: n_action_steps by default, max_action_steps at most",
    COMMITTED: "(steps, action_dim): actions already queued, from this observation's step on, to continue smoothly",
    LATENCY: "how many of the committed actions will have run when the reply arrives: all, by default",
    LAST_ACTION: "(action_dim,): what the largest step is measured from; by default the last of the previous reply",
}
