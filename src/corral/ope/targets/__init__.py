"""Target policies, whose value is estimated: what users give, bound to one set of logs."""
