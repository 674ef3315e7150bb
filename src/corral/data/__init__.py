"""Reading users' files: logs and tables of prompts."""
