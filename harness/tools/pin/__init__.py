"""Writing a manifest from a model's own files: `manifest init`."""
