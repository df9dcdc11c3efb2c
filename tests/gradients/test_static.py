"""The step with static shapes, on imitated CUDA kernels and graphs, against the plain one-pass step."""

import logging
from contextlib import nullcontext
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from accelerate.state import AcceleratorState
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_mtl import Task, methods
from hf_mtl.gradients.engine import OnePassEngine
from hf_mtl.gradients.grouping import SlotGroups, slot_ends
from hf_mtl.gradients.process_group import ProcessGroup
from hf_mtl.gradients.segments import Segment
from hf_mtl.gradients.static import Speedups, StaticEngine
from hf_mtl.modeling import static
from hf_mtl.step.combining import GradientCombiner, StepResult
from hf_mtl.step.speedups import with_speedups
from hf_mtl.step.task_objective import TaskObjective
from tests import reference, toys
from tests.devices import cuda_on_cpu, scenarios
from tests.devices.cuda_on_cpu import EVERYTHING, Calls, Graphs
from tests.devices.simulating import After, with_scaler
from tests.modeling import test_kinds

METHODS = [name for name in methods.GRADIENT_METHODS if "<" not in name]
METHODS += ["torchjd:UPGrad", {"name": "mgda", "shared_encoder": True}]


@pytest.fixture(autouse=True)
def _imitated_cuda(monkeypatch):
    cuda_on_cpu.offer(monkeypatch)


class Steps:
    """Single steps on a trainer's model and rows, with any engine and without the probes."""

    def __init__(self, trainer):
        self.model, (self.loader, _) = trainer.model.train(), trainer.setup.plan()
        self.plan = {task.name: 1 for task in self.model.tasks}

    def objective(self, speedups=None, **options):
        engine = StaticEngine(self.model, self.model.backbone) if speedups else OnePassEngine(self.model)
        if speedups:
            engine.use(speedups)
        return TaskObjective(self.model, engine, ProcessGroup(), **options)

    def combiner(self, objective, method="unit_norm"):
        scaling = methods.loss_scaling("none")
        return GradientCombiner(objective, self.model.tasks, methods.gradient_method(method), scaling)

    def draw(self, plan=None):
        return StepResult(0, plan or self.plan, self.loader.draw(plan or self.plan))

    def update(self, combiner, step):
        self.model.zero_grad()
        combiner.run(StepResult(0, step.plan, step.micro_batches), {})
        parameters = list(self.model.parameters())
        return reference.flat({p: p.grad for p in parameters if p.grad is not None}, parameters)


def test_every_method_gives_the_plain_update(tmp_path):
    """With accumulation, shared rows, and a step that leaves tasks out."""
    steps = Steps(scenarios.build(tmp_path, scenarios.Layout(1, 2), **scenarios.AUXILIARY))
    del steps.plan["idle"]
    plain, fast = steps.objective(), steps.objective(EVERYTHING)
    drawn = [steps.draw(), steps.draw({"tags": 1, "size": 1})]
    for method in METHODS:
        combiners = [steps.combiner(objective, method) for objective in (fast, plain)]
        for step in drawn[: 1 + (method == "unit_norm")]:
            assert toys.relative_error(*(steps.update(combiner, step) for combiner in combiners)) < 1e-4, method
    assert Graphs.replays


@pytest.mark.parametrize("family", ["roberta", "modernbert", "gpt2", "qwen2", "qwen3"])
def test_each_attention_kernel_gives_the_plain_update(tmp_path, family):
    steps = Steps(test_kinds.build(tmp_path, family, test_kinds.SERVED.get(family, ["mood", "tags"]), 3))
    step = steps.draw()
    expected = steps.update(steps.combiner(steps.objective()), step)
    for speedups in (Speedups(graphs=True), EVERYTHING):
        objective = steps.objective(speedups)
        assert toys.relative_error(steps.update(steps.combiner(objective), step), expected) < 1e-5
        assert not any(isinstance(found, str) for found in objective.engine.recorded.values())


def test_a_replay_follows_new_rows_and_draws_the_same_dropout(tmp_path):
    steps = Steps(toys.trainer(tmp_path, model=toys.backbone(dropout=0.2), per_device_train_batch_size=3))
    bf16 = partial(torch.autocast, "cpu", torch.bfloat16)
    eager = Speedups(flash_attention=True, grouped_mm=True)
    replayed, called = (steps.combiner(steps.objective(own, autocast=bf16)) for own in (EVERYTHING, eager))
    for step in (steps.draw() for _ in range(4)):
        with Calls():  # as when a graph is imitated: while it is watched, a linear layer rounds differently
            assert torch.equal(steps.update(replayed, step), steps.update(called, step))
    assert len(replayed.objective.engine.recorded) < 4 and Graphs.replays == 8


def test_a_whole_run_with_lora_masking_a_sampler_and_a_loss_scale(tmp_path, caplog):
    settings = scenarios.STATEFUL | {"trusted": ("mood", "tags"), "given": {"peft_config": scenarios.LORA}}
    updates = []
    for is_static in (True, False):
        trainer = scenarios.build(
            tmp_path / str(is_static), scenarios.Layout(1, 1), static_shapes=is_static, **settings
        )
        with caplog.at_level(logging.INFO, "hf_mtl"):
            found = scenarios.outcome(with_scaler(trainer, 1024.0))
        updates.append(found["weights"] - found["start"])
    AcceleratorState._reset_state(reset_partial_state=True)
    assert caplog.text.count("With static shapes, flash attention, grouped products, CUDA graphs.") == 1
    assert toys.relative_error(*updates) < 1e-3


def test_a_backward_pass_reads_no_value(tmp_path):
    steps = Steps(toys.trainer(tmp_path, model=toys.backbone(dropout=0.1)))
    combiner, step = steps.combiner(steps.objective(Speedups())), steps.draw()
    combiner.run(step, {})
    steps.model.zero_grad()
    with Calls() as seen:
        combiner.store.begin(4)
        combiner.objective.backward(step.micro_batches, step.loss_weights, combiner.store, [0])
        combiner.store.finish()
        combiner.store.gram()
    assert len(seen.calls) > 300 and not seen.reads


def test_the_backbones_operator_calls_do_not_grow_with_the_tasks(tmp_path):
    counts = []
    for number in (2, 16):
        tasks = [Task(f"task{own}", text="text", label="mood") for own in range(number)]
        steps = Steps(toys.trainer(tmp_path, tasks, toys.datasets(tasks, 3), per_device_train_batch_size=1))
        combiner = steps.combiner(steps.objective(EVERYTHING))
        steps.update(combiner, steps.draw())
        counts.append(Graphs.launches[-2:])
    assert counts[0] == counts[1]


def test_a_replayed_step_calls_fewer_operators_than_a_stock_pass(tmp_path):
    """Four tasks, against one padded batch of the stock model with one head."""
    steps = Steps(toys.trainer(tmp_path, model=toys.backbone(num_hidden_layers=4), per_device_train_batch_size=2))
    combiner, step = steps.combiner(steps.objective(Speedups(graphs=True))), steps.draw()
    steps.update(combiner, step)
    steps.model.zero_grad()
    with Calls() as ours:
        combiner.run(step, {})
    stock = steps.model.head("mood").with_backbone()
    batch = reference.stock_batch(steps.model.task("mood"), toys.sentences(8), toys.tokenizer())
    with Calls() as theirs:
        stock(**batch).loss.backward()
    assert len(ours.calls) < len(theirs.calls)


def test_a_batch_too_large_to_pad_takes_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(static, "_MOST_PADDED_TOKENS", 0)
    steps = Steps(toys.trainer(tmp_path, per_device_train_batch_size=2))
    step, objectives = steps.draw(), [steps.objective(Speedups(graphs=True)), steps.objective()]
    assert toys.relative_error(*(steps.update(steps.combiner(own), step) for own in objectives)) < 1e-5
    assert not Graphs.replays


def test_a_compiler_that_cannot_be_used_is_named(tmp_path, caplog):
    model = toys.trainer(tmp_path, toys.four_tasks()[:1], model=toys.backbone("mpnet")).model
    plain = OnePassEngine(model)
    assert with_speedups(model, plain, nullcontext, ProcessGroup(), compiler={"backend": "inductor"}) is plain
    assert "attention with a bias. So torch_compile has no effect." in caplog.text


def test_the_backbone_compiles_into_one_graph(tmp_path, monkeypatch, caplog):
    """Through the launcher's settings. The backend traces forward and backward, but builds no kernels."""
    monkeypatch.setattr("hf_mtl.step.speedups.offered", lambda device, dtype: None)
    monkeypatch.setattr("hf_mtl.step.speedups._Probe.fault", lambda *levels: None)  # which would trace twice
    trainers, updates = {}, []
    for backend in ("aot_eager", "no"):
        monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", backend)
        monkeypatch.setenv("ACCELERATE_DYNAMO_USE_FULLGRAPH", "true")
        AcceleratorState._reset_state(reset_partial_state=True)
        model = toys.backbone(num_hidden_layers=1)
        trainers[backend] = trainer = toys.trainer(tmp_path / backend, model=model, gradient_method="mgda", optim="sgd")
        before, graphs = toys.weights(trainer.model), torch._dynamo.utils.counters["stats"]["unique_graphs"]
        trainer.train()
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs == (backend != "no")
        updates.append(toys.weights(trainer.model) - before)
    assert toys.relative_error(*updates) < 1e-3


def noisy(folder, **settings):
    """Masking by token beside a plain task, with dropout."""
    method = {"name": "masking", "start": 0, "unit": "token"}
    given = {"trusted_dataset": {"tags": toys.sentences(6, seed=50)}}
    tasks = [task for task in toys.four_tasks() if task.name in ("mood", "tags")]
    model = toys.backbone(dropout=0.2, num_hidden_layers=1)
    options = {"noise_method": method, "trusted_finish": "none", "given": given, "max_steps": 1}
    return toys.trainer(folder, tasks, model=model, **options | settings)


@pytest.fixture
def _unprobed(monkeypatch):
    monkeypatch.setattr("hf_mtl.step.speedups._Probe.fault", lambda *levels: None)


@pytest.mark.usefixtures("_unprobed")
@pytest.mark.parametrize("is_static", [True, False])
def test_a_masked_step_is_repeated_under_the_same_dropout(tmp_path, is_static):
    """As rewards and affinities do, to measure what an update has gained."""
    trainer = noisy(tmp_path, learning_rate=0.0, static_shapes=is_static)
    seen = toys.Gradients(trainer)
    trainer.train()
    result = seen.step.result
    trainer.model.train()
    sums = seen.step.objective.losses(result.micro_batches, result.loss_weights, [0])
    assert {name: total / result.units[name] for name, total in sums.items()} == pytest.approx(result.losses)


def test_other_attention_kernels_than_the_probed_are_neither_compiled_nor_replayed(tmp_path, monkeypatch):
    """A compiled pass keeps the kernel that it was traced with, so masking's two passes would differ in dropout."""
    monkeypatch.setattr("hf_mtl.gradients.compiling.compiled", raising(AssertionError("compiled")))
    steps = Steps(toys.trainer(tmp_path, per_device_train_batch_size=2))
    fast = steps.combiner(steps.objective(Speedups(compiler={"backend": "inductor"}, graphs=True)))
    step = steps.draw()
    with sdpa_kernel(SDPBackend.MATH):
        found = steps.update(fast, step)
    assert toys.relative_error(found, steps.update(steps.combiner(steps.objective()), step)) < 1e-5
    assert not Graphs.replays


def test_a_replay_follows_what_a_callback_changes(tmp_path):
    model = toys.backbone("qwen2", num_hidden_layers=1)
    given = {"peft_config": scenarios.LORA | {"target_modules": ["q_proj"]}}
    steps = Steps(toys.trainer(tmp_path, toys.four_tasks()[:2], model=model, given=given))
    step, backbone = steps.draw(), steps.model.backbone
    fast, plain = (steps.combiner(steps.objective(own)) for own in (EVERYTHING, None))
    attention, rotary = backbone.layers[0].self_attn, backbone.rotary_emb
    changes = [
        lambda: attention.q_proj.scaling.update(default=1.0),
        lambda: setattr(rotary, "inv_freq", rotary.inv_freq * 3),
        lambda: backbone.load_state_dict({name: values / 2 for name, values in backbone.state_dict().items()}),
    ]
    before = steps.update(fast, step)
    for change in changes:
        change()
        expected = steps.update(plain, step)
        assert toys.relative_error(steps.update(fast, step), expected) < 1e-5 < toys.relative_error(before, expected)
        before = expected
    assert Graphs.replays == 8


def test_graphs_stop_growing_while_most_memory_is_still_free(tmp_path, monkeypatch):
    steps = Steps(toys.trainer(tmp_path, model=toys.backbone(num_hidden_layers=1), per_device_train_batch_size=2))
    optimizer = 3 * sum(parameter.nbytes for parameter in steps.model.parameters())
    monkeypatch.setattr(Graphs, "free_bytes", lambda graphs: 2**23 + optimizer - 1)  # a shape keeps 2**21
    combiner = steps.combiner(steps.objective(EVERYTHING))
    for plan in (None, {"tags": 1, "size": 1}):
        steps.update(combiner, steps.draw(plan))
    first, second = combiner.objective.engine.recorded.values()
    assert not isinstance(first, str) and second == "too little memory is free"


@pytest.mark.usefixtures("_unprobed")
def test_a_step_that_runs_out_of_memory_is_repeated_without_graphs(tmp_path, monkeypatch, caplog):
    """In the second micro-batch, when the first has added its gradients and counted its masked tokens."""
    task_losses, found = TaskObjective.task_losses, []

    def failing(at):
        calls = count(1)

        def losses(*given):
            if next(calls) in at:
                raise torch.OutOfMemoryError("no memory")
            return task_losses(*given)

        monkeypatch.setattr(TaskObjective, "task_losses", losses)

    for name, at in {"whole": (), "repeated": (5,)}.items():
        trainer = noisy(tmp_path / name, gradient_accumulation_steps=2, optim="sgd", logging_steps=1)
        failing(at)
        found.append(scenarios.outcome(trainer))
    assert caplog.text.count("because a batch needed their memory") == 1
    assert torch.equal(found[0]["weights"], found[1]["weights"]) and found[0]["log"] == found[1]["log"]
    failing((5, 6))
    with pytest.raises(torch.OutOfMemoryError):
        noisy(tmp_path / "twice", gradient_accumulation_steps=2).train()


@pytest.mark.usefixtures("_unprobed")
def test_graphs_are_freed_when_layers_are_frozen_and_when_training_ends(tmp_path):
    trainer, engines = toys.trainer(tmp_path, model=toys.backbone(num_hidden_layers=1), max_steps=2), []

    def freeze(*given):
        engines.append(trainer.run.step.objective.engine)
        assert engines[-1].recorded and not any(earlier.recorded for earlier in engines[:-1])
        trainer.model.backbone.embeddings.requires_grad_(False)

    trainer.add_callback(After(1, freeze))
    trainer.add_callback(After(2, freeze))
    trainer.train()
    assert [engine.recorded for engine in engines] == [{}, {}]


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


def test_each_level_that_fails_its_probe_is_left_out_and_named(tmp_path, monkeypatch, caplog):
    model = toys.trainer(tmp_path, toys.four_tasks()[:1], model=toys.backbone(num_hidden_layers=1)).model
    attend, plain = static.FlashAttention.attend, OnePassEngine(model)
    monkeypatch.setattr(static.FlashAttention, "attend", lambda *given, **named: attend(*given, **named).roll(1, 1))
    monkeypatch.setattr(functional, "grouped_mm", raising(torch.OutOfMemoryError("no memory")))
    monkeypatch.setattr(Graphs, "capture", raising(RuntimeError("not capturable")))
    engine = with_speedups(model, plain, partial(torch.autocast, "cpu", torch.bfloat16), ProcessGroup())
    assert engine.speedups == Speedups()
    assert "without flash attention, because the gradient of backbone." in caplog.text
    assert "without grouped products, because its probe met OutOfMemoryError: no memory" in caplog.text
    assert "without CUDA graphs, because no pass could be recorded: RuntimeError: not capturable" in caplog.text
    monkeypatch.setattr(SlotGroups, "add_sums", lambda *given: None)
    assert with_speedups(model, plain, nullcontext, ProcessGroup()) is plain
    assert "without static shapes, because the gradient of" in caplog.text


def test_a_shape_that_cannot_be_recorded_runs_without_a_graph(tmp_path, monkeypatch):
    steps = Steps(toys.trainer(tmp_path, model=toys.backbone(dropout=0.2), per_device_train_batch_size=2))
    step = steps.draw()
    expected = steps.update(steps.combiner(steps.objective(EVERYTHING)), step)
    free = iter(range(10**9, 0, -4 * 10**8))
    monkeypatch.setattr(Graphs, "free_bytes", lambda graphs: next(free))
    objective = steps.objective(EVERYTHING)
    assert torch.equal(steps.update(steps.combiner(objective), step), expected)
    assert list(objective.engine.recorded.values()) == ["too little memory is free"]


@pytest.mark.parametrize("seed", range(6))
def test_grouped_sums_equal_a_loop_over_the_slots(monkeypatch, seed):
    random, slots = np.random.default_rng(seed), 5
    edges = np.sort(random.integers(1, 40, slots + 1))
    edges[0], edges[2] = 0, edges[1]  # the second slot is empty
    segments = [Segment(slot, *edges[slot : slot + 2]) for slot in range(slots) if edges[slot] < edges[slot + 1]]
    left, right = (torch.from_numpy(random.integers(-2, 3, (48, 8 * n))).bfloat16() for n in random.permutation([1, 2]))
    left[edges[-1] :], ids = 0, torch.from_numpy(random.integers(0, 7, 48))
    grouped_mm = functional.grouped_mm  # on Blackwell, it leaves garbage for an empty group
    garbage = torch.from_numpy(np.where(np.diff(edges) == 0, np.nan, 0)).bfloat16()[:, None, None]
    monkeypatch.setattr(functional, "grouped_mm", lambda *given, offs: grouped_mm(*given, offs=offs) + garbage)
    if seed % 3 == 2:
        monkeypatch.setattr("hf_mtl.gradients.grouping._MASKED_PRODUCT", {})
    groups = SlotGroups(torch.from_numpy(slot_ends(segments, slots)), 48, segments, grouped_mm=seed % 3 == 0)
    width = left.shape[1]
    products, sums = torch.zeros(slots, width, right.shape[1]), torch.zeros(slots, width)
    tables = torch.zeros(slots, 9, width)[:, 1:8]
    groups.add_products(products, left, right), groups.add_sums(sums, left), groups.add_rows(tables, ids, left)
    for slot in range(slots):
        own = slice(*edges[slot : slot + 2])
        assert torch.equal(products[slot], left[own].float().T @ right[own].float())
        assert torch.equal(sums[slot], left[own].float().sum(0))
        assert torch.equal(tables[slot], torch.zeros(7, width).index_add_(0, ids[own], left[own].float()))


def test_a_shape_holds_its_sequences_and_all_filler(monkeypatch):
    monkeypatch.undo()
    random = np.random.default_rng(0)
    for _ in range(300):
        lengths = random.integers(1, random.choice([3, 40, 600]), random.integers(1, 200))
        shape = static.StaticShape.of(lengths, shortest=32)
        sizes = np.diff(shape.boundaries(lengths))
        assert len(sizes) == shape.sequences and sizes.sum() == shape.tokens and sizes.max() <= shape.longest
        assert (sizes[: len(lengths)] == lengths).all()
        assert shape.tokens - lengths.sum() <= max(255, lengths.sum() / 8)
