"""The parts that `MultiTaskTrainer` wires into `Trainer`."""
