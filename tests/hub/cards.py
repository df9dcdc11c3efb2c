import re

from huggingface_hub import ModelCard


def run_snippet(card):
    """The variables that a card's usage snippet leaves."""
    variables = {}
    exec(re.search(r"```python\n(.*?)```", card, re.S)[1], variables)
    return variables


def scores(card):
    """By task, split and metric, as the Hub's client reads them."""
    results = ModelCard(card).data.eval_results or ()
    return {(result.task_name, result.dataset_split, result.metric_type): result.metric_value for result in results}
