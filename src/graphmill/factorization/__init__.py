"""Ratings in, a recommender out."""
