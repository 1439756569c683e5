"""Node features, gathered by batch from memory, a mapped file, a GPU or other ranks."""
