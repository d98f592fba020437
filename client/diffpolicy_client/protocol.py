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
AGENT = PREFIX + "agent"
RECORD = PREFIX + "record"
END = PREFIX + "end"
ALERTS = PREFIX + "alerts"
"""In a reply: a list of maps, each with a kind, a key and a message."""
ACTION, SUCCESS, INTERVENTION = "action", "success", "intervention"
MARKS = (SUCCESS, INTERVENTION)
"""True or false beside the observations, for a server that records."""
PREVIOUS_ACTION = "previous_action"
"""Beside the observations, if the metadata has it true: the command sent just before, or one for each of them."""

CONTROLS = {
    RESET: "true: start an episode, with no history and fresh noise; it may be sent without observations",
    SEED: "with a reset: the seed of the noise, in place of the server's",
    STEPS: "how many actions to return: n_action_steps by default, max_action_steps at most",
    COMMITTED: "(steps, action_dim): actions already queued, from this observation's step on, to continue smoothly",
    LATENCY: "how many of the committed actions will have run when the reply arrives: all, by default",
    LAST_ACTION: "(action_dim,): the last command that was sent, which the reply goes on from",
    AGENT: "true: the client sees every step, so it joins chunks, checks for alerts and sends what is to be recorded. "
    "Its values and the reply's are relative to the metadata's origins",
    RECORD: "without observations: a list of steps to record, each a map of observations, `action` and any marks",
    END: "with those: true if they end the episode",
}
