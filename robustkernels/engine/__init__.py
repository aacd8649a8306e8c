"""The classifier, and how its passes are made fast."""
