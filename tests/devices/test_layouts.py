"""Several real processes, with replicas or shards, and other devices, against one CPU process on the same rows."""

import json

import numpy as np
import pytest
import torch

from benchmarks import ranks
from tests import toys
from tests.devices import scenarios
from tests.devices.scenarios import ACCELERATORS, ALL, BACKBONES, BY_HAND, EVALUATED, LAYOUTS, RESUMED, SAME

SEVERAL = ["ddp", "fsdp", "three"]
FLOAT32, BF16 = ([name for name in BACKBONES if name.endswith(precision)] for precision in ("float32", "bf16"))
# A covering set: each scenario runs on some layout of several processes, and each layout gets each sort of scenario.
COVER = {
    "methods": {
        "ddp": "sum projection mgda-shared-encoder unit_norm torchjd initial-uniform frozen",
        "fsdp": "mgda current-temperature-coupled frozen",
        "three": "metabalance fade power_mean-fixed",
        "standin": "mgda torchjd current-temperature-coupled",
    },
    "samplers": {
        "ddp": "counterfactual signal-gradient_norm signal-self_prediction_gain signal-mean_prediction_gain",
        "fsdp": "flad exp3-decoupled signal-l2_gain signal-target_prediction_gain",
        "three": "prior-proportional signal-prediction_gain signal-gradient_l2_gain",
        "standin": "flad counterfactual",
    },
    "noise": {
        "ddp": "noise-masking noise-correction noise-auto",
        "fsdp": "noise-projection noise-masking",
        "three": "finish",
        "standin": "noise-projection noise-auto",
    },
    "precision": {
        "ddp": "bf16 scaler non-finite static",
        "fsdp": "bf16 overflow",
        "three": "overflow",
        "standin": "non-finite",
    },
    "evaluation and LoRA": {
        "ddp": "lora unequal-replicas tokenized",
        "fsdp": "lora",
        "three": "evaluated audited",
        "standin": "lora audited",
    },
    "resuming": {
        "ddp": "resumed resumed-stock streamed two-hosts",
        "fsdp": "resumed-lora resumed-in-stages moved begun",
        "three": "moved resumed-stock-lora",
        "standin": "moved",
    },
    "stock scripts": {
        "ddp": "stock-lora stock-causal-lm named-projection named-metabalance sft-projection sft-packed-metabalance",
        "fsdp": "stock stock-trusted",
        "three": "stock",
        "standin": "stock",
    },
    "kinds": {
        "ddp": "encoder-kinds",
        "fsdp": "decoder-kinds seq2seq-kinds",
        "three": "decoder-kinds",
        "standin": "bert-float32 deberta-v2-float32 albert-float32 qwen2-float32 t5-float32",  # it has no autocast
    },
}
NAMES = {layout: [name for sort in COVER.values() for name in sort[layout].split()] for layout in COVER["methods"]}
if "cuda" in LAYOUTS:
    NAMES["cuda"] = [name for name in SAME if name not in ("scaler", "overflow", "static")]
    NAMES["cuda"] += [*EVALUATED, "moved", "begun", "audited", *BACKBONES]
# What the others are compared with. The single process's own resuming is tested in `training/test_resume.py`.
_COMPARED = {name for names in NAMES.values() for name in names} & {*SAME, *EVALUATED, "audited", "bf16"}
NAMES["one"] = sorted({*_COMPARED, "stateful", *FLOAT32, *BF16})
SLOW = {("three", name) for name in NAMES["three"]}
SLOW |= {(layout, name) for sort in COVER.values() for layout in sort for name in sort[layout].split()[1::2]}


def cases(names, layouts=(*SEVERAL, *ACCELERATORS)):
    pairs = [(layout, name) for layout in layouts for name in names if name in NAMES[layout]]
    marked = [pytest.param(*pair, marks=[pytest.mark.slow] * (pair in SLOW)) for pair in pairs]
    return pytest.mark.parametrize(("layout", "name"), marked)


def test_every_scenario_runs_in_several_processes():
    assert {name for layout in SEVERAL for name in NAMES[layout]} == set(ALL) - {"stateful"}  # `moved` ends as it does


@pytest.fixture(scope="module")
def folder(tmp_path_factory, request):
    """One launch for each layout that is tested. They run side by side, since ranks mostly wait for each other."""
    folder = tmp_path_factory.mktemp("layouts")
    ours = [item for item in request.session.items if item.path == request.path and "layout" in item.fixturenames]
    tested = {(item.callspec.params["layout"], item.callspec.params["name"]) for item in ours}
    tested |= {("one", name) for _, name in tested} | {("one", name) for name in {*NAMES["one"]} - _COMPARED}
    names = {layout: [name for name in NAMES[layout] if (layout, name) in tested] for layout in LAYOUTS}
    ranks.launch(1, scenarios.begin, folder, LAYOUTS["one"])
    started = [
        ranks.start(layout.ranks, scenarios.run_all, folder / name, layout, names[name])
        for name, layout in LAYOUTS.items()
        if names[name]
    ]
    assert set(ranks.finish([process for processes in started for process in processes])) == {0}
    return folder


@pytest.fixture
def results(folder):
    def of(layout, name):
        files = [folder / layout / f"{name}.{rank}.pt" for rank in range(LAYOUTS[layout].ranks)]
        found = [torch.load(file, weights_only=False) for file in files]
        for rank in found:
            assert "error" not in rank, rank["error"]
        return found

    return of


def assert_same_update(found, expected, tolerance=1e-5):
    update = expected["weights"] - expected["start"]
    assert update.abs().max() > 1e-3
    assert (found["weights"] - expected["weights"]).norm() <= tolerance * update.norm()


@cases(SAME | EVALUATED)
def test_any_layout_trains_as_one_process(results, layout, name):
    [alone], (first, *others) = results("one", name), results(layout, name)
    assert_same_update(first, alone)
    assert first["sharded"] == (layout == "fsdp")
    assert first["idle"] is None or torch.equal(*first["idle"])
    for entry, expected in zip(first["log"], alone["log"], strict=True):
        assert entry.keys() == expected.keys()
        for key, value in expected.items():
            assert entry[key] == pytest.approx(value, rel=1e-3 if "/weight" in key else 1e-4, abs=1e-5), key
    for other in others:
        assert torch.equal(other["weights"], first["weights"])
        assert other["sampler"] == first["sampler"]


def numbers(value):
    if isinstance(value, dict | list):
        return [number for part in (value.values() if isinstance(value, dict) else value) for number in numbers(part)]
    return [] if isinstance(value, str) else [value]


@cases([name for name in SAME if any(word in name for word in ("signal", "exp3", "flad", "counterfactual"))])
def test_the_bandit_is_fed_by_all_ranks(results, layout, name):
    alone, several = (numbers(json.loads(results(where, name)[0]["sampler"])) for where in ("one", layout))
    assert several == pytest.approx(alone, rel=5e-3, abs=1e-4)  # rewards are small differences over the learning rate


@cases(EVALUATED)
def test_evaluation_and_prediction_count_each_row_once(results, layout, name):
    [alone] = results("one", name)
    scores = {key: value for key, value in alone["metrics"].items() if not key.endswith(("runtime", "second"))}
    scores |= alone.get("exact", {})  # in one process, the stock loop gives a short last batch a full batch's weight
    for rank in results(layout, name):
        assert {key: rank["metrics"][key] for key in scores} == pytest.approx(scores, rel=1e-5, abs=1e-5)
        for found, expected in zip(rank.get("predictions", ()), alone.get("predictions", ()), strict=True):
            for task, logits in expected.items():
                np.testing.assert_allclose(found[task], logits, atol=1e-5, strict=True)
        assert all(torch.equal(rank[again], rank["weights"]) for again in ("saved", "resumed") if again in rank)


@cases(["stock-causal-lm"])
def test_a_stock_script_gets_trainers_update(results, layout, name):
    for found in results(layout, name):
        assert_same_update(found, found["trainer"])
        assert found["losses"] == pytest.approx(found["trainer"]["losses"], rel=1e-5)


@cases(BY_HAND)
def test_a_scripts_own_losses_get_the_update_written_by_hand(results, layout, name):
    for found in results(layout, name):
        assert_same_update(found, found | {"weights": found["expected"]}, 1e-4)
        assert "losses" not in found or found["losses"][0] == pytest.approx(found["losses"][1], rel=1e-5)


@cases(["audited"])
def test_an_audit_judges_each_row_once(results, layout, name):
    for rank in results(layout, name):
        np.testing.assert_allclose(rank["suspicion"], results("one", name)[0]["suspicion"], atol=1e-3, strict=True)


@cases(BACKBONES, ACCELERATORS)
def test_each_tasks_gradient_and_answers_on_a_device(results, layout, name):
    family, _, precision = name.rpartition("-")
    [found], [expected] = results(layout, name), results("one", f"{family}-float32")
    assert (found["device"], found["packed"]) == (layout, family != "albert")
    assert_same_gradients(found, expected, precision)
    assert precision != "float32" or found["answers"] == expected["answers"]


@cases(BF16, ["one"])
def test_each_tasks_gradient_in_bf16(results, layout, name):
    [found], [expected] = results(layout, name), results(layout, name.replace("bf16", "float32"))
    assert_same_gradients(found, expected, "bf16")


def assert_same_gradients(found, expected, precision):
    for gradients in zip(found["gradients"], expected["gradients"], strict=True):
        assert toys.relative_error(*gradients) < {"float32": 1e-5, "fp16": 0.03, "bf16": 0.2}[precision]


@cases(RESUMED)
def test_resuming_in_the_second_epoch_is_bit_exact(results, layout, name):
    for rank in results(layout, name):
        assert 1 < rank["epoch"] < 2
        assert torch.equal(rank["weights"], rank["unbroken"]["weights"])
        assert rank["sampler"] == rank["unbroken"]["sampler"]


@cases(["resumed-in-stages"])
def test_resuming_in_a_later_stage_is_bit_exact(results, layout, name):
    for rank in results(layout, name):
        assert len(rank["resumed"]) >= 2
        assert all(torch.equal(weights, rank["weights"]) for weights in rank["resumed"].values())


@cases(["two-hosts"])
def test_hosts_without_a_shared_disk_each_save_and_resume(results, layout, name):
    first, second = results(layout, name)
    assert torch.equal(first["last"], second["last"])
    for host in (first, second):
        assert host["log"] == host["unbroken"]["log"]
        assert all(torch.equal(host["saved"], one["weights"]) for one in (first, host, host["unbroken"]))


@cases(["moved"])
def test_several_ranks_resume_what_one_began(results, layout, name):
    assert_same_update(results(layout, name)[0], results("one", "stateful")[0])


@cases(["begun"])
def test_one_rank_resumes_what_several_began(results, folder, tmp_path, layout, name):
    results(layout, name)
    trainer = scenarios.build(tmp_path, LAYOUTS["one"], **scenarios.MOVING)
    found = scenarios.outcome(trainer, resume_from_checkpoint=str(folder / layout / name / "checkpoint-2"))
    assert_same_update(found, results("one", "stateful")[0])


@cases(["non-finite", "overflow"])
def test_one_ranks_infinite_gradient_skips_the_step_on_all(results, layout, name):
    for rank in results(layout, name):
        assert [entry.get("skipped_steps", 0) for entry in rank["log"]] == [0, 1, 1]


@cases(["bf16"])
def test_bf16_stays_close(results, layout, name):
    first, second = results(layout, name)
    assert_same_update(first, results("one", name)[0], tolerance=0.05)
    assert torch.equal(first["weights"], second["weights"])


@cases(["decoder-kinds", "seq2seq-kinds"], ["fsdp"])
def test_fsdp_takes_one_pass_where_it_can(results, layout, name):
    assert ("Fast path" in results(layout, name)[0]["messages"]) == (name == "decoder-kinds")


@cases(["tokenized"])
def test_one_rank_tokenises_and_all_map_its_files(results, layout, name):
    first, second = results(layout, name)
    assert (first["calls"], second["calls"]) == (first["sources"], 0)
    assert first["mapped"] == second["mapped"] and len(first["mapped"]) == first["sources"]
    assert first["left"] == []


@cases(["sum", "frozen", "lora", "bf16", "scaler", "stock", "stock-lora"], SEVERAL)
def test_the_log_names_the_layout_and_the_path(results, layout, name):
    messages = results(layout, name)[0]["messages"]
    path = "padded batches, with the model's own loss" if name.startswith("stock") else "Fast path"
    expected = ("(FSDP2)", path) if layout == "fsdp" else ("(DDP)", "Fast path")
    assert all(words in messages for words in expected), messages
