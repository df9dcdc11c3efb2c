"""One optimiser step, from the sampler's plan to `.grad`. Nothing here knows of `Trainer`."""
