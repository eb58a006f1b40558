import itertools
import json
from pathlib import Path

import curves
import edit_anchors as anchors
import PIL.Image
import plot
import pytest
from helpers import load_edited_script, requires_posix, train_run

import td3_continuous as td3


def write_run(name, returns, seed=1, **flags):
    directory = Path("runs", name)
    directory.mkdir(parents=True)
    flags = {"env_id": "Task-v0", "seed": seed, "total_timesteps": 20, "gamma": 0.99, "device": "cpu"} | flags
    (directory / "args.json").write_text(json.dumps({"script": "td3_continuous", "flags": flags}))
    rows = [f"{10 * i},{value},0,7,5,{60 * i}\n" for i, value in enumerate(returns, 1)]
    (directory / "eval.csv").write_text(
        "step,return_mean,return_std,q_start,discounted_return,seconds\n" + "".join(rows)
    )


def group_runs(against_time=False):
    return curves.group_runs(curves.find_runs([Path("runs"), Path("runs").resolve()]), against_time)


def test_line_is_the_interquartile_mean_inside_its_interval():
    for seed, value in enumerate([0, 10, 20, 30, 1000]):
        write_run(str(seed), [seed, value], seed)
    returns, values = plot.draw_figure(group_runs(), against_time=True, values=True).axes
    assert returns.lines[0].get_xydata().tolist() == [[1, 2], [2, 20]]
    assert [(line.get_linestyle(), line.get_ydata()[0]) for line in values.lines] == [("--", 7), ("-", 5)]
    low, high = plot.compute_interval(group_runs()[0].get_column("return_mean"))
    assert 0 <= low[1] < 20 < high[1] <= 1000
    assert (
        f"| 20.0 [{plot.format_value(low[1])}, {plot.format_value(high[1])}] | 20.0 | 212 (441) |"
        in plot.format_table(group_runs())
    )


def test_smoothing_is_a_trailing_mean_of_each_seed():
    write_run("a", [0, 6, 3, 9])
    write_run("b", [2, 0, 7, 11], seed=2)
    (axes,) = plot.draw_figure(group_runs(), against_time=False, values=False, window=3).axes
    assert axes.lines[0].get_xydata().tolist() == [[10, 1], [20, 2], [30, 3], [40, 6]]
    assert axes.get_ylabel() == "evaluation return (mean of last 3)"
    assert "| 6.00 (0.00) |" in plot.format_table(group_runs(), last=3)


@pytest.mark.parametrize("flag", ["last", "smooth"])
def test_empty_window_is_refused(flag):
    with pytest.raises(ValueError, match=f"--{flag} must be at least 1"):
        plot.Args([Path("runs")], **{flag: 0})


def test_only_finished_runs_with_the_same_flags_are_pooled(capsys):
    write_run("a", [1, 2])
    write_run("b", [1, 2], seed=2, device="cuda")
    write_run("c", [1, 2], seed=3, gamma=0.9)
    write_run("d", [1], seed=4)
    write_run("e", [], seed=5)
    write_run("repeat", [1, 2])
    assert {curve.label: len(curve.runs) for curve in group_runs()} == {
        "TD3 gamma=0.9": 1,
        "TD3 gamma=0.99": 2,
        "TD3 gamma=0.99 seed=4 (unfinished)": 1,
        "TD3 gamma=0.99 seed=5 (unfinished)": 1,
    }
    assert "repeats the seed" in capsys.readouterr().err
    assert [len(curve.runs) for curve in group_runs(against_time=True)] == [1] * 5
    plot.main(plot.Args([Path("runs")]))
    assert "not yet evaluated" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cells"),
    [
        ({"last": 3}, "| 20 to 40 | 4.67 |"),
        ({"last": 9}, "| 10 to 40 | 3.75 |"),
        ({"until": 35}, "| 30 | 4.00 |"),
        ({"until": 2, "x": "time", "last": 2}, "| 10 to 20 | 1.50 |"),
        ({"until": 5}, "| not yet evaluated |"),
    ],
)
def test_table_applies_last_and_until(flags, cells, capsys):
    write_run("a", [1, 2, 4, 8])
    plot.main(plot.Args([Path("runs")], **flags))
    assert f"| TD3 {cells}" in capsys.readouterr().out


def test_time_limit_ends_the_line_at_the_slowest_seed_and_scores_each_seed_separately():
    write_run("a", [1, 2, 4])
    write_run("b", [1, 2, 4], seed=2)
    Path("runs/b/eval.csv").write_text("step,return_mean,seconds\n10,1,60\n20,2,130\n30,4,200\n")
    (curve,) = group_runs(against_time=True)
    curve.truncate("seconds", 128)
    assert curve.steps == [10]
    cells = plot.format_statistics(curve, "return_mean", last=1)
    assert cells[0] == "10 to 20"
    assert cells[4] == "1: 2.00; 2: 1.00"


def test_flag_values_are_escaped_in_markdown(capsys):
    write_run("a", [1, 2], env_id="$\\bad{$ | <b>")
    plot.main(plot.Args([Path("runs")]))
    assert r"| \$\\bad{\$ \| \<b\> | TD3 |" in capsys.readouterr().out


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("flag_count", [1, 8])
def test_legends_are_inside_the_figure_and_overlap_nothing(env_count, flag_count):
    for env_index, value in itertools.product(range(env_count), range(4)):
        flags = {f"flag_{index}": value for index in range(flag_count)}
        write_run(f"{env_index}-{value}", [1, 2], env_id=f"Env{env_index}-v0", **flags)
    figure = plot.draw_figure(group_runs(), against_time=False, values=False)
    figure.draw_without_rendering()
    legends = [axes.get_legend().get_window_extent() for axes in figure.axes]
    assert len(legends) == env_count
    assert all(figure.bbox.contains(*corner) for legend in legends for corner in legend.corners())
    boxes = legends + [axes.bbox for axes in figure.axes]
    assert not any(first.overlaps(second) for first, second in itertools.combinations(boxes, 2))


def test_trained_run_is_plotted(capsys):
    train_run(td3, eval_every=30)
    plot.main(plot.Args([Path("run")], out=Path("new/curves.png")))
    assert "| Pendulum-v1 | TD3 | 60 |" in capsys.readouterr().out
    assert len(PIL.Image.open("new/curves.png").getcolors(10**6)) > 50


def test_two_versions_of_a_script_are_not_pooled():
    for seed, comment in enumerate(["one", "one", "other"]):
        train_run(
            load_edited_script(td3, {anchors.MODULE_LEVEL: f"# {comment}"}, "idea.py"),
            f"runs/{seed}",
            seed=seed,
            total_timesteps=11,
        )
    sizes = {curve.label: len(curve.runs) for curve in group_runs()}
    names = [next(Path(f"runs/{seed}").glob("*.py")).stem.removeprefix("script_") for seed in (0, 2)]
    assert sizes == {f'idea code="{names[0]}"': 2, f'idea code="{names[1]}"': 1}


def test_small_returns_keep_three_significant_figures():
    for seed, value in enumerate([0.15, 0.2004, 0.35]):
        write_run(str(seed), [0, value], seed)
    assert "| 0.200 | 0.233 (0.104) | 0: 0.150; 1: 0.200; 2: 0.350 |" in plot.format_table(group_runs())


def test_added_column_can_be_plotted(capsys):
    write_run("a", [1, 2])
    write_run("b", [1, 2], seed=2)
    Path("runs/a/eval.csv").write_text("step,return_mean,success\n10,1,\n20,2,0.75\n")
    plot.main(plot.Args([Path("runs")], y="success"))
    output = capsys.readouterr()
    assert "| 20 | 0.750 |" in output.out
    assert "b. ValueError: eval.csv needs the columns step and success" in output.err
    figure = plot.draw_figure(
        curves.group_runs(curves.find_runs([Path("runs/a")], "success"), False), False, False, "success"
    )
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[20, 0.75]]
    assert figure.axes[0].get_ylabel() == "success"


def test_spreadsheet_csv_is_parsed_or_the_error_names_the_cause(capsys):
    write_run("a", [1, 2])
    path = Path("runs/a/eval.csv")
    baseline = plot.format_table(group_runs())
    head, *rows = path.read_text().split()
    lines = [f"{head},notes", f'{rows[0]},"fell, at 3 m"', f"{rows[1]},", ",,,,,,"]
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert plot.format_table(group_runs()) == baseline
    path.write_text("\n".join([head, *rows]).replace(",", ";"))
    with pytest.raises(SystemExit, match="None of the runs"):
        group_runs()
    assert "separated by commas" in capsys.readouterr().err


def test_unreadable_run_is_reported_and_skipped(capsys):
    with pytest.raises(SystemExit, match="no run in or below runs"):
        group_runs()
    write_run("bad", ["many"])
    write_run("good", [1, 2], seed=2)
    assert [run.directory.name for curve in group_runs() for run in curve.runs] == ["good"]
    assert f"Skipped {Path('runs/bad').resolve()}" in capsys.readouterr().err


@requires_posix
def test_symlinked_run_directory_is_found_once():
    write_run("a", [1, 2])
    write_run("b", [1, 2], seed=2)
    Path("runs/b").rename("elsewhere")
    Path("runs/b").symlink_to("../elsewhere")
    Path("runs/alias").symlink_to("a")
    assert [run.directory.name for run in curves.find_runs([Path("runs")])] == ["elsewhere", "a"]
