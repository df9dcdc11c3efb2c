"""Choose how a script is trained, once `Trainer` holds its model."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import UserError
from ..tasks import Task
from .arguments import is_overridden
from .loss_setup import LossSetup
from .script_setup import ScriptSetup
from .scripts import is_plain_module, is_users_class
from .stock_setup import StockSetup


def script_setup(trainer: Any, tasks: Sequence[Task] | None, *, may_call: bool) -> tuple[ScriptSetup, bool]:
    """The setup with its data loaded, and whether that choice is final.

    A subclass's `compute_loss` may need what its constructor sets after ours, so it only runs if `may_call`.
    """
    stock, own = StockSetup(trainer, None, tasks), LossSetup(trainer, None, tasks)
    waits = is_overridden(trainer, "compute_loss") and not may_call
    if is_plain_module(trainer.model):
        is_stock = False
    elif isinstance(trainer.train_dataset, Mapping):
        needs_stock = trainer.trusted_dataset is not None or trainer.is_fsdp_enabled
        is_stock = not (own.has_user_loss or is_users_class(trainer.model)) and (
            needs_stock or (len(trainer.train_dataset) > 1 and stock.packs_datasets())
        )
    else:
        is_stock = not tasks and (stock.is_plain if waits else not _has_named_losses(own, is_plain=stock.is_plain))
    setup = stock if is_stock else own
    if setup is stock or not waits:
        setup.load_data()
    else:
        setup.check_settings()
    return setup, not waits


def _has_named_losses(own: LossSetup, *, is_plain: bool) -> bool:
    trainer = own.trainer
    if not (is_overridden(trainer, "compute_loss") or is_users_class(trainer.model)) or trainer.is_fsdp_enabled:
        return False
    try:
        return own.is_named
    except Exception as error:
        if isinstance(error, UserError) or not is_plain:
            raise
        return False  # a plain script's loss may only work once training has begun
