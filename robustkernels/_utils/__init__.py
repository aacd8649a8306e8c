"""Plumbing that every layer shares. It imports nothing else of the package."""
