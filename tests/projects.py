"""Recipes on made-up files."""

from ruamel.yaml import YAML

from tests import toys

TASKS = {
    "mood": {"text": "text", "label": "mood"},
    "tags": {"text": "tokens", "label": "tags"},
    "size": {"text": "text", "label": "size", "metric": {"name": "pearson", "greater_is_better": False}},
}


def write(folder, model, tasks, **settings):
    """`tasks` maps names in `TASKS` to further fields. Every path in the recipe is relative, but the model's."""
    entries = []
    for number, (name, fields) in enumerate(tasks.items()):
        files = {split: f"{name}-{split}.jsonl" for split in ("train", "validation", "test")}
        entry = {"name": name, **TASKS[name], **files, **fields}
        for offset, split in enumerate((*files, "trusted")):
            if entry.get(split):
                toys.sentences(24, 10 * number + offset).to_pandas().to_json(
                    folder / entry[split], orient="records", lines=True
                )
        entries.append(entry)
    defaults = {"output_dir": str(folder / "out"), "max_steps": 4, "learning_rate": 0.01, "use_cpu": True}
    plain = {"sampler": "all", "loss_scaling": "none", "gradient_method": "sum"}
    YAML().dump(
        {"model_name_or_path": model, "tasks": entries, **defaults, **plain, **settings}, folder / "recipe.yaml"
    )
    return folder / "recipe.yaml"
