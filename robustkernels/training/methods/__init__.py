"""Training methods: each takes a batch and does its updates."""
