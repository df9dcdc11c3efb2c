import torch

from benchmarks import own_scripts
from tests import toys


def test_the_peers_take_our_step(shared, tiny_bert, tmp_path):
    contenders, updates = own_scripts.named_losses(tiny_bert, steps=2, batch_size=4), []
    for number, name in enumerate(("projection", "loop", "TorchJD, loss by loss")):
        torch.manual_seed(0)
        trainer = contenders[name](str(tmp_path / str(number)))
        trainer.args.optim, trainer.args.learning_rate = "sgd", 0.1
        start = toys.weights(trainer.model)
        trainer.train()
        updates.append(toys.weights(trainer.model) - start)
    assert toys.relative_error(updates[1], updates[0]) < 1e-4
    assert toys.relative_error(updates[2], updates[0]) < 1e-2  # it regularises
