"""Link prediction, on plain graphs and knowledge graphs."""
