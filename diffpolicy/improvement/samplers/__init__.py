"""What an improved policy samples its chunks with."""
