"""The user's ids, and the indices that kernels work on."""
