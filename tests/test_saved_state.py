"""A checkpoint holds every attribute that an edit adds to the agent or the buffer."""

import os
import pickle
from pathlib import Path

import edit_anchors as anchors
import numpy as np
import pytest
import torch
from helpers import (
    CPU,
    assert_resumes_exactly,
    assert_same,
    evaluate_run,
    format_return,
    get_replay_rows,
    get_update_count,
    get_weights,
    load_checkpoint,
    load_edited_script,
    load_script,
    read_evaluations,
    resume_run,
    train_run,
)

import td3_continuous as td3

SUM_TREE = """
    class SumTree:
        def __init__(self, size, owner):
            self.nodes = np.zeros(2 * size)
            self.size = size
            self.owner = owner
            self.combine = lambda left, right: left + right

        def set_priority(self, index, priority):
            index += self.size
            self.nodes[index] = priority
            while index > 1:
                index //= 2
                self.nodes[index] = self.combine(self.nodes[2 * index], self.nodes[2 * index + 1])

        def sample_index(self):
            mass = np.random.rand() * self.nodes[1]
            index = 1
            while index < self.size:
                index *= 2
                if mass >= self.nodes[index]:
                    mass -= self.nodes[index]
                    index += 1
            return index - self.size
"""
owners = pytest.mark.parametrize(
    ("anchor", "variable", "class_name"),
    [(anchors.AGENT_INIT, "agent", "Agent"), (anchors.BUFFER_INIT, "replay", "ReplayBuffer")],
    ids=["agent", "buffer"],
)


def test_modules_optimisers_and_python_values_resume(script):
    attributes = """
        self.model = nn.Linear(obs_dim, 1)
        self.model_optimizer = torch.optim.RMSprop(self.model.parameters(), momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.critic_optimizer, 7, 0.5)
        self.model_scheduler = torch.optim.lr_scheduler.MultiStepLR(self.model_optimizer, [40])
        self.count = 0
        self.average = torch.zeros(())
        self.history = []
        self.latest = None
        self.actor.calls = 0
        self.activation = torch.relu
        self.device = device
        self.pair = (torch.zeros(1), 2)
        self.constants = (nn.ReLU, nn.functional.elu, lambda x: x, np.tanh, Path("a"))
        self.ready = False
    """
    updates = """
        self.model_optimizer.zero_grad()
        self.activation(self.model(batch.obs)).square().mean().backward()
        self.model_optimizer.step()
        self.scheduler.step()
        self.model_scheduler.step()
        self.ready = bool(self.pair[0].add_(1) > 5)
        self.count += 1
        self.actor.calls += 2
        self.latest = batch.obs.mean(dim=0)
        self.prediction = self.model(batch.obs)  # with its autograd graph
        self.average = 0.9 * self.average + np.random.rand() + random.random()
        self.history.append(self.average.item())
    """
    script = load_edited_script(script, {anchors.AGENT_INIT: attributes, anchors.AFTER_CRITIC_STEP: updates})
    agent = assert_resumes_exactly(script)["agent"]
    assert agent[":count"] == len(set(agent[":history"])) == agent[":pair"][0] == 50
    assert agent["actor:calls"] == 100
    assert agent[":critic_optimizer"]["param_groups"][0]["lr"] == 3e-4 / 2**7
    assert agent[":model_optimizer"]["state"][0]["step"] == 50
    assert agent[":ready"] is True
    assert agent[":latest"].shape == (3,)
    assert ":constants" not in agent


@owners
@pytest.mark.parametrize(
    ("initial_value", "statement", "expected"),
    [
        ("np.zeros(2)", "value += 1", np.full(2, 60.0)),
        ("deque(maxlen=40)", "value.append(step)", list(range(21, 61))),
        ("{'steps': deque(maxlen=40)}", "value['steps'].append(step)", {"steps": list(range(21, 61))}),
        ("1.0", "value = max(value, np.float32(100 - step))", 99),
        ("None", "value = [np.True_, np.int64(step)]", [True, 60]),
    ],
    ids=["array", "deque", "nested deque", "float to numpy", "list of numpy"],
)
def test_numpy_values_and_deques_resume(anchor, variable, class_name, initial_value, statement, expected):
    edits = {
        anchor: f"self.value = {initial_value}",
        anchors.AFTER_ENV_STEP: statement.replace("value", f"{variable}.value"),
    }
    state = assert_resumes_exactly(load_edited_script(td3, edits))
    assert_same(state[variable][":value"], expected)


def test_sum_tree_on_the_buffer_resumes():
    edits = {
        anchors.MODULE_LEVEL: SUM_TREE,
        anchors.BUFFER_INIT: "self.tree = SumTree(64, owner=self)",
        anchors.BUFFER_ADD: "self.tree.set_priority(self.added, abs(reward))",
        anchors.BUFFER_SAMPLE: "indices = torch.tensor([self.tree.sample_index() for _ in range(batch_size)])",
    }
    state = assert_resumes_exactly(load_edited_script(td3, edits))
    assert state["replay"]["tree:nodes"][1] == pytest.approx(get_replay_rows(state)[:, 4].abs().sum().item())


def test_priority_tensor_on_the_buffer_resumes():
    edits = {
        anchors.BUFFER_INIT: "self.priorities = torch.zeros(capacity)",
        anchors.BUFFER_ADD: "self.priorities[self.added] = abs(reward)",
        anchors.BUFFER_SAMPLE: "indices = torch.multinomial(self.priorities, batch_size, replacement=True)",
    }
    state = assert_resumes_exactly(load_edited_script(td3, edits), buffer_size=60)
    assert torch.equal(state["replay"][":priorities"], get_replay_rows(state)[:, 4].abs())


def test_module_on_the_buffer_resumes():
    edits = {anchors.BUFFER_INIT: "self.norm = nn.BatchNorm1d(3)", anchors.BUFFER_ADD: "self.norm(torch.randn(4, 3))"}
    state = assert_resumes_exactly(load_edited_script(td3, edits))
    assert state["replay"][":norm"]["num_batches_tracked"] == 60


@pytest.mark.parametrize("variable", ["agent", "replay"])
def test_second_buffer_resumes_without_its_empty_rows(variable):
    edits = {
        anchors.BEFORE_LOOP: f"recent = {variable}.recent = ReplayBuffer(10**6, 3, 1, device)",
        anchors.AFTER_ENV_STEP: "recent.add(obs, action, 2 * reward, next_obs, terminated)",
        anchors.UPDATE_CALL: "run.metrics |= update(recent.sample(8), update_actor=True)",
    }
    script = load_edited_script(td3, edits)
    state = assert_resumes_exactly(script)
    assert torch.equal(torch.cat(state[variable]["recent:rows"])[:, 4], 2 * get_replay_rows(state)[:, 4])
    assert Path("stopped/checkpoint.pt").stat().st_size < 200_000
    assert format_return(read_evaluations("stopped")[-1]) in evaluate_run(script, "stopped")


def test_object_created_during_training_resumes_under_another_module_name():
    edits = {
        anchors.MODULE_LEVEL: "@dataclasses.dataclass\nclass Tally:\n    count: int = 0",
        anchors.BUFFER_INIT: "self.tally = None",
        anchors.BUFFER_ADD: "self.tally = self.tally or Tally()\nself.tally.count += 1",
    }
    train_run(load_edited_script(td3, edits), total_timesteps=31)
    (saved_script,) = Path("run").glob("*.py")
    assert resume_run(load_script(saved_script), total_timesteps=60)["replay"][":tally"].count == 60


def test_flag_changed_in_the_loop_resumes():
    script = load_edited_script(td3, {anchors.AFTER_ENV_STEP: "args.exploration_noise *= 0.9"})
    state = assert_resumes_exactly(script)
    assert state["agent"]["args:exploration_noise"] == pytest.approx(0.1 * 0.9**60)
    assert script.load_args("stopped").exploration_noise == 0.1


@owners
@pytest.mark.parametrize("value", ["np.random.default_rng(0)", "iter([])", "[nn.Parameter(torch.ones(1))]"])
def test_unsaveable_attribute_is_named_before_training(anchor, variable, class_name, value):
    script = load_edited_script(td3, {anchor: f"self.handle = {value}"})
    with pytest.raises(script.RunError, match=f"Cannot save .*{class_name}.handle"):
        train_run(script)
    assert not Path("run").exists()


@owners
@pytest.mark.parametrize("value", ["lambda: step", "(item for item in [])"], ids=["unpicklable", "uncopyable"])
@pytest.mark.parametrize(("checkpoint_minutes", "saved_step"), [(10, 60), (0, 12)])
def test_attribute_that_becomes_unsaveable_loses_nothing_else(
    anchor, variable, class_name, value, checkpoint_minutes, saved_step
):
    edits = {anchor: "self.handle = None", anchors.AFTER_ENV_STEP: f"if step >= 12:\n    {variable}.handle = {value}"}
    script = load_edited_script(td3, edits)
    with pytest.raises(script.RunError, match=f"Cannot save .*{class_name}.handle"):
        train_run(script, checkpoint_minutes=checkpoint_minutes)
    state = load_checkpoint()
    assert state["step"] == len(get_replay_rows(state)) == saved_step
    assert get_update_count(state) == saved_step - 10
    assert_same(get_weights(state), torch.load("run/agent.pt"))


def test_loading_calls_no_function_from_the_file():
    class MakeDirectory:
        def __reduce__(self):
            return os.mkdir, ("created",)

    torch.save({"agent": MakeDirectory()}, "file.pt")
    with pytest.raises(pickle.UnpicklingError):
        td3.load_file(Path("file.pt"), CPU)
    assert not Path("created").exists()
