"""`python -m benchmarks.gpu`: all that there is to learn from half an hour on a GPU."""
