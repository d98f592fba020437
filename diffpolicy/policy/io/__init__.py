"""Policy folders: saving, loading, the model card and the Hub."""
