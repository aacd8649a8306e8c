"""The one training loop, `rk.fit`, and its parts."""
