"""Click models: logistic regression and factorisation machines on an embedding table."""
