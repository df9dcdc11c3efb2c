"""A backbone whose class is in its own folder, and answers otherwise than the stock class of its config."""

from tests import toys

_MODULE = """
from transformers import BertModel

from .factor import FACTOR


class Negated(BertModel):
    def __init__(self, config, **options):
        super().__init__(config, **options)
        self.pooler.register_forward_hook(lambda module, inputs, pooled: pooled * FACTOR)
"""


def trainer(base, output_dir, *, trusted=True, **settings):
    backbone = toys.backbone()
    backbone.config.auto_map = {"AutoModel": "negated.Negated"}
    backbone.save_pretrained(base)
    (base / "negated.py").write_text(_MODULE)
    (base / "factor.py").write_text("FACTOR = -5\n")
    options = {"trust_remote_code": trusted}
    return toys.trainer(output_dir, toys.four_tasks()[:1], model=str(base), model_init_kwargs=options, **settings)
