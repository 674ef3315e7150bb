"""The keys that language-model algorithms share. Configs only hold and validate values."""
