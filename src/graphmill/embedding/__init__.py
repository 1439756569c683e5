"""A vector per node or word: DeepWalk, node2vec, LINE and word2vec."""
