"""Reading users' tables. The files' formats are read here once, for both `logs` and `records` of prompts."""
