"""The attacks that make training batches. All run on the attack engine."""
