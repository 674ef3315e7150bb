"""The learner, which turns a loss and batches into new weights on either engine."""
