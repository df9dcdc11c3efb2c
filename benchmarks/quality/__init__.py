"""How good a model the default run gives, and how soon."""
