"""From tokenised rows to the micro-batches of a step."""
