"""Fitted Q Evaluation (Le et al. 2019), over a finite horizon.

Q(s, a, h), the value with h steps left, is a network's features of (s, a) times weights for each h.
Those weights are solved exactly, and the features are trained against a target network.
"""
