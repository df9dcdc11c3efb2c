"""Learning from noisy labels, beside what a user could do instead."""
