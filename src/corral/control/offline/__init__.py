"""Learning from logs: the steps to train on, the policy that comes of them, and handing it on."""
