import ctypes.util
import shutil
import sys
import tracemalloc
from pathlib import Path

import edit_anchors as anchors
import gymnasium as gym
import numpy as np
import PIL.Image
import PIL.ImageSequence
import pytest
import video
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer
from helpers import (
    ROOT,
    format_return,
    load_edited_script,
    make_argv,
    read_evaluations,
    start_python,
    train_run,
    wait_for_exit,
)

import td3_continuous as td3

HOPPER_FLAGS = {"env_id": "Hopper-v4", "env_kwargs": {"max_episode_steps": 15}, "total_timesteps": 11}


@pytest.fixture
def camera_ids(monkeypatch):
    """Renders noise, and lists the camera that each frame used."""
    recorded_ids = []
    rng = np.random.default_rng(0)

    def render(self, mode):
        recorded_ids.append(self.camera_id)
        return rng.integers(256, size=(64, 64, 3), dtype=np.uint8)

    monkeypatch.setattr(MujocoRenderer, "render", render)
    monkeypatch.setenv("DISPLAY", ":0")
    return recorded_ids


@pytest.mark.skipif(sys.platform != "linux", reason="tests the headless set-up")
def test_headless_video_has_distinct_frames_at_real_speed():
    train_run(td3, **HOPPER_FLAGS)
    process = start_python(
        ROOT / "tools/video.py", "run/best.pt", "--env-kwargs", '{"width": 96, "height": 64}', DISPLAY=""
    )
    output = process.communicate()[0]
    if "Cannot render" in output:
        pytest.skip("needs EGL")
    assert process.returncode == 0, output
    assert format_return(read_evaluations()[-1]) in output, output
    (path,) = Path("run").glob("video-*.webp")
    frames = [(np.array(f), f.info["duration"]) for f in PIL.ImageSequence.Iterator(PIL.Image.open(path))]
    assert sum(duration for _, duration in frames) == 15 * 8  # Hopper's step is 8 ms
    assert frames[0][0].shape[:2] == (64, 96)
    assert frames[0][0].std() > 10
    assert not np.array_equal(frames[0][0], frames[-1][0])


@pytest.mark.skipif(not ctypes.util.find_library("EGL"), reason="needs EGL")
def test_env_that_renders_trains():
    """Mesa and Triton each bring an LLVM, and the process crashes if Mesa's is loaded first."""
    hopper = "gym.make('Hopper-v5', render_mode='rgb_array', width=32, height=32, max_episode_steps=5)"
    Path("rendered.py").write_text(
        f"import gymnasium as gym\ngym.register('Rendered-v0', lambda: gym.wrappers.RenderCollection({hopper}))"
    )
    flags = make_argv(env_id="rendered:Rendered-v0", total_timesteps=12, run_dir="run")
    output = wait_for_exit(start_python(td3.__file__, *flags, MUJOCO_GL="egl"))
    assert format_return(read_evaluations()[-1]) in output


@pytest.mark.parametrize(
    ("env_id", "kwargs", "camera"), [("Hopper-v5", {}, 0), ("Hopper-v5", {"camera_id": -1}, -1), ("Reacher-v5", {}, -1)]
)
def test_tracking_camera_is_the_default(env_id, kwargs, camera, camera_ids):
    recorder = video.FrameRecorder(gym.make(env_id, render_mode="rgb_array", **kwargs), Path("frames.tiff"))
    recorder.reset()
    recorder.render_frame()
    assert camera_ids == [camera]  # 0 is the model's tracking camera, and -1 the static one


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_frame_memory_is_bounded(camera_ids):
    recorder = video.FrameRecorder(gym.make("HalfCheetah-v5", render_mode="rgb_array"), Path("frames.tiff"))
    recorder.reset()
    recorder.step(np.zeros(6, np.float32))
    tracemalloc.start()
    for _ in range(199):
        recorder.step(np.zeros(6, np.float32))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    with PIL.Image.open("frames.tiff") as frames:
        assert frames.n_frames == 200
        assert allocated_bytes < 50 * 64 * 64 * 3


def test_run_of_an_edited_copy_requires_the_script_flag(camera_ids):
    train_run(load_edited_script(td3, {}), **HOPPER_FLAGS)
    with pytest.raises(SystemExit, match="mine.py.*--script"):
        video.main(video.Args(Path("run")))
    video.main(video.Args(Path("run"), script=Path("mine.py")))
    assert len(list(Path("run").glob("video-*.webp"))) == 1


def test_missing_renderer_is_reported():
    train_run(td3, **HOPPER_FLAGS)
    output = wait_for_exit(start_python(ROOT / "tools/video.py", "run", MUJOCO_GL="disable"), 1)
    assert "libegl1" in output
    assert "Traceback" not in output


def test_video_uses_the_scripts_wrappers(camera_ids, capsys):
    edits = {anchors.MAKE_ENV_END: "env = gym.wrappers.TransformReward(env, lambda reward: 2.0)"}
    train_run(load_edited_script(td3, edits), eval_episodes=0, **HOPPER_FLAGS)
    video.main(video.Args(Path("run"), script=Path("mine.py"), env_kwargs='{"max_episode_steps": 4}'))
    assert "Return: 8.00" in capsys.readouterr().out


def test_video_refuses_a_script_with_another_policy(camera_ids):
    train_run(load_edited_script(td3, {anchors.ACTOR_INIT: "self.net[1] = nn.Tanh()"}), **HOPPER_FLAGS)
    with pytest.raises(SystemExit, match="other actions"):
        video.main(video.Args(Path("run"), script=Path(td3.__file__)))


def test_randomised_env_is_recorded(camera_ids):
    shutil.copy(ROOT / "recipes/randomised.py", ".")
    train_run(td3, **HOPPER_FLAGS | {"env_id": "randomised:RandomHopper-v0"})
    video.main(video.Args(Path("run")))
    assert len(list(Path("run").glob("video-*.webp"))) == 1
