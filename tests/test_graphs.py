"""An update gives the eager result, whether it is compiled, replayed as a CUDA graph or falls back from either."""

import edit_anchors as anchors
import pytest
import torch
from helpers import (
    assert_resumes_exactly,
    assert_same_state,
    get_replay_rows,
    get_update_count,
    get_weights,
    load_checkpoint,
    load_edited_script,
    make_agent,
    make_argv,
    make_batch,
    requires_gpu,
    resume_run,
    run_update,
    start_python,
    train_run,
    wait_for_exit,
)
from torch.testing import assert_close

import ddpg_continuous as ddpg
import td3_continuous as td3

FALLBACK_MESSAGE = "without a graph"
EAGER_FLAGS = {"compile": False, "cuda_graphs": False}
SCHEDULER = "self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.critic_optimizer, 0.9)"
graph_backends = pytest.mark.parametrize(
    "flags",
    [{"compile": True, "hidden_sizes": [16]}, pytest.param({"device": "cuda"}, marks=requires_gpu)],
    ids=["trace", "cuda"],
)
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])


def scale_reward(expression):
    return {anchors.UPDATE_START: f"batch = batch._replace(reward=batch.reward * {expression})"}


def make_loop_edits(anchor, declaration, statement, expression):
    """Return edits that declare a value, change it from step 30 on, and read it in the update."""
    return {anchor: declaration, anchors.AFTER_ENV_STEP: f"if step >= 30:\n    {statement}"} | scale_reward(expression)


# By the text that the message must contain.
FALLBACK_EDITS = {
    "agent.count": {anchors.AGENT_INIT: "self.count = 0", anchors.UPDATE_START: "self.count += 1"},
    "agent.actor_count": {
        anchors.AGENT_INIT: "self.actor_count = 0",
        anchors.AFTER_ACTOR_STEP: "self.actor_count += 1",
    },
    "agent.total": {
        anchors.AGENT_INIT: "self.total = torch.zeros((), device=device)",
        anchors.UPDATE_START: "self.total = self.total + 1",
    },
    "agent.history": {anchors.AGENT_INIT: "self.history = []", anchors.UPDATE_START: "self.history.append(1)"},
    "agent.args.tau": {anchors.AFTER_ENV_STEP: "args.tau *= 0.9"},
    "critic_optimizer.param_groups.0.lr": {
        anchors.AGENT_INIT: SCHEDULER,
        anchors.AFTER_CRITIC_STEP: "self.scheduler.step()",
    },
    "param_groups.0.lr": {anchors.AGENT_INIT: SCHEDULER, anchors.AFTER_ENV_STEP: "agent.scheduler.step()"},
    "target_actor": {
        anchors.AFTER_ACTOR_STEP: "self.target_actor.net[0].bias.data = self.actor.net[0].bias.data / 2",
    },
    "gradients": {anchors.Anchor("replace", "Agent.update", "critic_optimizer.zero_grad"): "pass"},
    "np.random": scale_reward("np.random.rand()"),
    "update_actor": {anchors.UPDATE_CALL: "run.metrics |= update(replay.sample(8), update_actor=step % 3)"},
    "agent.scale": make_loop_edits(anchors.AGENT_INIT, "self.scale = 1.0", "agent.scale *= 0.9", "self.scale"),
    "agent.array": make_loop_edits(
        anchors.AGENT_INIT, "self.array = np.ones(1)", "agent.array *= 0.9", "self.array[0]"
    ),
    "agent.items": make_loop_edits(anchors.AGENT_INIT, "self.items = [1]", "agent.items.append(1)", "len(self.items)"),
    "agent.table": make_loop_edits(anchors.AGENT_INIT, "self.table = {0: 1}", "agent.table.clear()", "len(self.table)"),
    "mine.SCALE": make_loop_edits(anchors.MODULE_LEVEL, "SCALE = 1.0", "globals()['SCALE'] *= 0.9", "SCALE"),
    "mine.TENSOR": make_loop_edits(
        anchors.MODULE_LEVEL, "TENSOR = torch.ones(())", "globals()['TENSOR'] = TENSOR * 0.9", "TENSOR"
    ),
    "mine.Config.scale": make_loop_edits(
        anchors.MODULE_LEVEL, "class Config:\n    scale = 1.0", "Config.scale *= 0.9", "Config.scale"
    ),
    "mine.RNG": {anchors.MODULE_LEVEL: "RNG = np.random.default_rng(0)"} | scale_reward("RNG.random()"),
}


def test_act_and_update_read_no_value_on_the_host(script, monkeypatch):
    """Meta tensors have no values, so .item(), a branch on a tensor or a copy to the CPU would raise."""
    monkeypatch.setattr(torch.optim.Adam, "step", lambda _: None)  # its fused kernel refuses them
    with torch.device("meta"):
        batch = make_batch(script)
    agent = make_agent(script).to("meta")
    assert all(value.is_meta for count in (1, 2) for value in run_update(agent, batch, count).values())
    assert agent.act(batch.obs[:1], explore=True).shape == (1, 3)


@graph_backends
def test_graph_equals_eager_and_resumes(script, flags, skip_compiler, capsys):
    flags = flags | {"updates_per_step": 3, "eval_every": 25}
    assert_same_state(assert_resumes_exactly(script, **flags), train_run(script, **flags | EAGER_FLAGS))
    assert FALLBACK_MESSAGE not in capsys.readouterr().out


@graph_backends
def test_graph_replay_runs_no_python(flags, skip_compiler, capsys):
    train_run(load_edited_script(td3, {anchors.UPDATE_START: "print('update')"}), **flags)
    python_call_count = capsys.readouterr().out.splitlines().count("update")
    assert 0 < python_call_count < 20  # of 50 updates


@graph_backends
@pytest.mark.parametrize("name", FALLBACK_EDITS)
@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
def test_changing_python_value_falls_back_to_eager(name, flags, skip_compiler, capsys):
    state = train_run(load_edited_script(td3, FALLBACK_EDITS[name]), "graph", **flags)
    (message,) = [line for line in capsys.readouterr().out.splitlines() if FALLBACK_MESSAGE in line]
    assert name in message
    assert_same_state(state, train_run(load_edited_script(td3, FALLBACK_EDITS[name]), **flags | EAGER_FLAGS))


@graph_backends
@pytest.mark.parametrize(
    "expression",
    [
        "batch.obs.max().item()",
        "float(batch.obs.max())",
        "batch.obs.tolist()[0][0]",
        "float(batch.obs.cpu().numpy().max())",
        "(2 if batch.obs.sum() > 0 else 1)",
    ],
)
def test_host_read_falls_back_to_eager(expression, flags, skip_compiler, capsys):
    script = load_edited_script(td3, scale_reward(expression))
    assert_same_state(train_run(script, "graph", **flags), train_run(script, **flags | EAGER_FLAGS))
    assert capsys.readouterr().out.count(FALLBACK_MESSAGE) == 1


@graph_backends
def test_in_place_tensor_changes_keep_the_graph(flags, skip_compiler, capsys):
    edits = {
        anchors.AGENT_INIT: "self.count = torch.zeros((), device=device)\nself.scale = torch.ones((), device=device)",
        anchors.UPDATE_START: "batch.reward.mul_(self.scale / self.count.add_(1))",
        anchors.BEFORE_CRITIC_STEP: "nn.utils.clip_grad_norm_(self.critics.parameters(), 0.1)",
        anchors.AFTER_ENV_STEP: "agent.scale *= 0.9",
    }
    script = load_edited_script(td3, edits)
    assert_same_state(train_run(script, "graph", **flags), train_run(script, **flags | EAGER_FLAGS))
    assert FALLBACK_MESSAGE not in capsys.readouterr().out


@graph_backends
@pytest.mark.parametrize(
    ("class_name", "options"),
    [
        ("AdamW", "fused=True, capturable=True"),
        ("SGD", "momentum=0.9"),
        ("RMSprop", "capturable=device.type == 'cuda'"),
    ],
)
def test_documented_optimiser_options_keep_the_graph(class_name, options, flags, skip_compiler, capsys):
    code = f"self.critic_optimizer = torch.optim.{class_name}(self.critics.parameters(), 1e-4, {options})"
    script = load_edited_script(ddpg, {anchors.AGENT_INIT: code})
    assert_same_state(assert_resumes_exactly(script, **flags), train_run(script, **flags | EAGER_FLAGS))
    assert FALLBACK_MESSAGE not in capsys.readouterr().out


@pytest.mark.parametrize("name", ["agent.args.tau", "agent.actor_count"])
def test_fallback_compiles_nothing_before_or_after_a_resume(name):
    """The compiler draws other noise, so one compiled update would change the weights."""
    script = load_edited_script(td3, FALLBACK_EDITS[name])
    assert_same_state(assert_resumes_exactly(script, stop_step=30, compile=True), train_run(script))


@devices
def test_compiled_update_is_close_to_eager(script, device, monkeypatch, capsys):
    # The compiler draws its own noise, so here the noise is a fixed pattern.
    monkeypatch.setattr(torch, "randn_like", lambda x: torch.ones_like(x).cumsum(0).sin())
    torch._dynamo.reset()
    flags = {"device": device, "hidden_sizes": [16]}
    compiled = train_run(script, "compiled", compile=True, **flags)
    eager = train_run(script, "eager", **flags)
    assert FALLBACK_MESSAGE not in capsys.readouterr().out
    assert_close(get_weights(compiled), get_weights(eager), rtol=1e-3, atol=1e-4)
    assert_close(get_replay_rows(compiled), get_replay_rows(eager), rtol=1e-3, atol=1e-4)


@devices
def test_compiled_noise_is_standard_normal_and_independent(device, capsys):
    """SAC draws twice in each update. The compiler must neither merge the draws nor repeat them in the next update."""
    draw = "torch.randn_like(self.draws[0])"
    edits = {
        anchors.AGENT_INIT: "self.draws = torch.zeros(4, 5000, device=device)",  # two draws from each of two updates
        anchors.UPDATE_START: f"self.draws.copy_(torch.stack([*self.draws[2:], {draw}, {draw}]))",
    }
    script = load_edited_script(ddpg, edits)
    agent = script.train(script.parse_args(make_argv(compile=True, device=device, hidden_sizes=[16])))
    noise = agent.draws.cpu()
    assert FALLBACK_MESSAGE not in capsys.readouterr().out
    assert_close(noise.mean(dim=1), torch.zeros(4), rtol=0, atol=0.1)
    assert_close(noise.cov(), torch.eye(4), rtol=0, atol=0.1)


@devices
def test_compiled_run_resumes_exactly(device):
    torch._dynamo.reset()
    assert_resumes_exactly(ddpg, compile=True, hidden_sizes=[16], device=device)


def test_interrupt_during_compilation_saves_the_run(monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    def compile_function(function, **_):
        return raise_interrupt if isinstance(function, torch.fx.GraphModule) else function

    monkeypatch.setattr(torch, "compile", compile_function)
    with pytest.raises(KeyboardInterrupt):
        train_run(ddpg, compile=True)
    assert load_checkpoint()["step"] == 11
    assert_same_state(resume_run(ddpg, compile=False), train_run(ddpg, "uninterrupted"))


def test_missing_compiler_is_reported_before_training(tmp_path):
    variables = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    output = wait_for_exit(start_python(td3.__file__, *make_argv(compile=True), **variables), 1)
    assert "No working C++ compiler" in output
    assert "Traceback" not in output
    assert not (tmp_path / "runs").exists()


@requires_gpu
@pytest.mark.parametrize(("first_device", "second_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_run_resumes_on_another_device(first_device, second_device):
    before = train_run(td3, device=first_device, total_timesteps=31)
    after = resume_run(td3, device=second_device, total_timesteps=60)
    assert torch.equal(get_replay_rows(after)[:31], get_replay_rows(before))
    assert get_update_count(after) == 50
    assert 0 < (after["agent"]["actor.net.0.weight"] - before["agent"]["actor.net.0.weight"]).abs().max() < 0.02
    assert all(not tensor.is_cuda for tensor in torch.load("run/policy.pt").values())
    assert not next(td3.load_agent("run").parameters()).is_cuda
