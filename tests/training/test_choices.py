import logging

import pytest

from hf_mtl import Task
from tests import toys

ONE_INPUT = toys.sentences(8)


def two_tasks(**second):
    return [Task("a", text="text", label="mood"), Task("b", text="text", label="size", **second)]


@pytest.mark.parametrize(
    "tasks, settings, expected",
    [
        (two_tasks(), {}, "temperature none sum"),
        (two_tasks()[:1], {}, "all none sum"),
        (two_tasks(weight=0), {}, "all none sum"),
        (two_tasks(weight=2), {}, "all none sum"),
        (two_tasks(), {"train": {"a": ONE_INPUT, "b": ONE_INPUT}}, "all none sum"),
        (two_tasks(), {"loss_scaling": "current"}, "all current sum"),
        (two_tasks(), {"gradient_method": "sum"}, "all none sum"),
        (two_tasks(), {"gradient_method": "mgda"}, "all none mgda"),
        (two_tasks(role="auxiliary"), {}, "all none fade"),
        (two_tasks(role="auxiliary"), {"sampler": "flad"}, "flad none fade"),
        (two_tasks(role="auxiliary"), {"sampler": "proportional"}, "proportional none sum"),
        (two_tasks(role="auxiliary"), {"model": toys.backbone().requires_grad_(False)}, "all none sum"),
    ],
)
def test_auto_suits_the_situation_and_is_logged(tmp_path, caplog, tasks, settings, expected):
    with caplog.at_level(logging.INFO, "hf_mtl"):
        toys.trainer(tmp_path, tasks, **{"gradient_method": "auto", "max_steps": 1, **settings}).train()
    assert "sampler: {}, loss_scaling: {}, gradient_method: {},".format(*expected.split()) in caplog.text
