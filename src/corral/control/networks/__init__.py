"""The torch modules that policies and critics are built from."""
