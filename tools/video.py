"""Record one deterministic episode of a saved agent, as an animated WebP at real speed: python tools/video.py DIR"""

import contextlib
import dataclasses
import json
import os
import runpy
import sys
import tempfile
import time
from pathlib import Path
from typing import IO, Any

import gymnasium as gym
import numpy as np
import PIL.Image
import PIL.TiffImagePlugin
import tyro

ROOT = Path(__file__).resolve().parent.parent
TARGET_FRAME_RATE = 25  # rendering is slow, so steps between these frames are skipped


@dataclasses.dataclass
class Args:
    """Record one episode of a saved agent, and write the animation into its run directory."""

    run: tyro.conf.Positional[Path]  # a run directory, or a file in it such as best.pt
    script: Path | None = None  # the script that made the run, if it is your own copy
    seed: int | None = None  # selects the episode's initial state; if unset, the run's seed
    env_kwargs: str = "{}"  # JSON, added to the run's own: '{"width": 256, "height": 256}'


def append_page(tiff: IO[bytes], page: PIL.Image.Image) -> None:
    writer = PIL.TiffImagePlugin.AppendingTiffWriter(tiff)  # reads the file as it is freed, so it must not outlive it
    page.save(writer, "TIFF", compression="tiff_adobe_deflate")
    writer.newFrame()


class FrameRecorder(gym.Wrapper):
    """Writes the current episode's frames to a TIFF file, so that memory use does not grow with its length."""

    def __init__(self, env: gym.Env, frames_path: Path) -> None:
        super().__init__(env)
        simulator: Any = env.unwrapped
        with contextlib.suppress(AttributeError, KeyError):  # raised if this is not a MuJoCo model with such a camera
            if simulator.camera_id is None and simulator.camera_name is None:  # the default camera is static
                simulator.mujoco_renderer.camera_id = simulator.model.camera("track").id
        step_seconds = getattr(simulator, "dt", None) or 1 / (env.metadata.get("render_fps") or 30)
        self.steps_per_frame = max(1, round(1 / TARGET_FRAME_RATE / step_seconds))
        self.frame_milliseconds = round(1000 * self.steps_per_frame * step_seconds)
        self.frames_path = frames_path
        self.step_count = 0

    def reset(self, **kwargs: Any) -> Any:
        self.step_count = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Any:
        if self.step_count % self.steps_per_frame == 0:
            with self.frames_path.open("r+b" if self.step_count else "w+b") as file:
                append_page(file, self.render_frame())
        self.step_count += 1
        return self.env.step(action)

    def render_frame(self) -> PIL.Image.Image:
        try:
            return PIL.Image.fromarray(np.array(self.env.render()))
        except Exception as error:  # each rendering backend has its own types
            sys.unraisablehook = lambda _: None  # a partly initialised renderer raises again as it is freed
            requirements = "MuJoCo needs EGL (Debian: libegl1 libgl1-mesa-dri), and classic control needs pygame"
            sys.exit(f"Cannot render {self.unwrapped}. {requirements}. ({error!r:.400})")


def load_script(path: Path | None, script_name: str) -> dict[str, Any]:
    """Return the globals of the script at path, or of the stock script with this name."""
    stock_scripts = {script.stem: script for script in ROOT.glob("*_continuous.py")}
    path = path or stock_scripts.get(script_name)
    if not path or not path.is_file():
        sys.exit(f"Pass the path of {script_name}.py, which made this run, with --script.")
    script = runpy.run_path(str(path))
    if "open_agent" not in script:
        sys.exit(f"{path} has no open_agent. CHANGELOG.md has the upgrade step for a copy of an earlier release.")
    return script


def main(args: Args) -> None:
    directory = (args.run.parent if args.run.is_file() else args.run).resolve()
    try:
        metadata = json.loads((directory / "args.json").read_text())
        env_kwargs = metadata["flags"]["env_kwargs"] | json.loads(args.env_kwargs) | {"render_mode": "rgb_array"}
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"Check that {directory} holds a run, and that --env-kwargs is a JSON object. ({error})")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")
    script = load_script(args.script, metadata["script"])
    flags = {"env_kwargs": env_kwargs, "eval_episodes": 1}
    if args.seed is not None:
        flags["seed"] = args.seed

    video_path = directory / f"video-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.webp"
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            with script["open_agent"](args.run, **flags) as (agent, env):
                recorder = FrameRecorder(env.env, Path(temporary_directory, "frames.tiff"))
                env.env = recorder
                script["evaluate"](agent, env, agent.args)
        except script["RunError"] as error:
            sys.exit(str(error))
        with PIL.Image.open(recorder.frames_path) as frames:
            frames.save(video_path, save_all=True, duration=recorder.frame_milliseconds)
    print(f"Video: {video_path}")


if __name__ == "__main__":
    main(tyro.cli(Args, config=[tyro.conf.DisallowNone]))
