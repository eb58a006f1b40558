"""A seed fixes a run, and nothing else disturbs it."""

import torch
from helpers import (
    assert_resumes_exactly,
    assert_same_state,
    get_replay_rows,
    load_checkpoint,
    make_argv,
    make_toy_flags,
    read_evaluations,
    start_python,
    train_run,
    wait_for_exit,
)

import td3_continuous as td3

GLOBAL_RNG_FLAGS = make_toy_flags(global_noise=True, seeds_torch=True, observations="float64")


def test_seed_is_reproducible_across_processes():
    wait_for_exit(start_python(td3.__file__, *make_argv(run_dir="fresh")))
    assert_same_state(load_checkpoint("fresh"), train_run(td3))
    other = train_run(td3, "other", seed=2)
    assert (
        get_replay_rows(other)[:10, :4] != get_replay_rows(load_checkpoint())[:10, :4]
    ).all()  # observations and actions


def test_evaluation_does_not_change_training(script):
    assert_same_state(
        train_run(script, "often", eval_every=25, **GLOBAL_RNG_FLAGS),
        train_run(script, eval_episodes=0, **GLOBAL_RNG_FLAGS),
    )
    assert [row["step"] for row in read_evaluations("often")] == [25, 50, 60]


def test_env_that_seeds_torch_repeats_neither_initial_states_nor_noise():
    rows = get_replay_rows(train_run(td3, total_timesteps=120, learning_starts=119, **GLOBAL_RNG_FLAGS))
    assert len(rows[::3, 0].unique()) == 40
    assert len(rows[:, 3].unique()) == 120


def test_env_that_uses_the_global_generators_resumes_exactly():
    assert_resumes_exactly(td3, eval_every=7, **GLOBAL_RNG_FLAGS)


def test_noise_is_uncorrelated_across_steps():
    draws = []
    for step in range(5000):
        td3.seed_generators("agent", 1, step)
        draws.append(torch.randn(2))
    noise = torch.stack(draws)
    lagged = torch.cat([noise[:-2], noise[1:-1], noise[2:]], dim=1)
    torch.testing.assert_close(lagged.T.cov(), torch.eye(6), rtol=0, atol=0.06)
