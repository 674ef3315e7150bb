"""What language-model algorithms share: models, generation, prompts and rewards."""
