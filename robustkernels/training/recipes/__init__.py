"""Whole experiments as plain settings, the papers' among them."""
