"""Propensities estimated from the logs: the classifier, the checks of it, and what a confounder could do."""
