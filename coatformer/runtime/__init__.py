"""Process-level services that need no MMEngine."""
