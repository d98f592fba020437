"""Policy folders: saving, loading and the model card."""
