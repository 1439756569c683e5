"""Top-k search and metrics, which models use to serve and to score themselves."""
