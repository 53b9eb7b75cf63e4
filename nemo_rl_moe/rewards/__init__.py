"""Rewards, and the processes that compute the ones that could hang."""
