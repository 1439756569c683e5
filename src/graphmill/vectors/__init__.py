"""`Embedding`, which several jobs give, and the files that vectors are read from."""
