"""Which ways to resume are found in a running program."""

import json
import subprocess
import sys

import pytest

START = "import json, sys; from gpuq_hook import imports, options; imports.start()\n"
SHOW = "print(json.dumps([options.show(way) for way in options.ways()]))"


def parser(*options):
    lines = [f"parser.add_argument({each})" for each in options]
    return "\n".join(
        [
            "import argparse",
            "parser = argparse.ArgumentParser()",
            *lines,
            "parser.parse_args()",
            SHOW,
        ]
    )


@pytest.mark.parametrize(
    ("source", "ways"),
    [
        (
            parser("'--resume'", "'--no-resume-opt', action='store_true'", "'--wandb-resume-id'"),
            ["--resume={checkpoint}", "--resume={folder}"],
        ),
        (
            parser(
                "'-r', '--resume', action='store_true'",
                "'--ckpt-path'",
                "'--checkpoint', default='x'",
            ),
            ["--resume", "--resume --ckpt-path={checkpoint}", "--ckpt-path={checkpoint}"],
        ),
        (parser("'--init', choices=['scratch', 'resume']"), ["--init=resume"]),
        (
            parser("'--resume_evolve'", "'--resume', nargs='?', const=True, default=False"),
            ["--resume={checkpoint}", "--resume", "--resume={folder}"],
        ),
        (parser("'--resume_iter', type=int, default=0"), ["--resume_iter={step}"]),
        (parser("'--pretrained'", "'--continue-on-error', action='store_true'"), []),
        (
            "import click\n@click.command()\n@click.option('--resume', is_flag=True)\n"
            f"def f(resume): {SHOW}\nf()",
            ["--resume"],
        ),
        (
            f"init_from = 'scratch'\nsys.argv\nif init_from == 'resume': pass\n{SHOW}",
            ["--init_from=resume"],
        ),
        (f"resume = False\n{SHOW}", []),
    ],
)
def test_the_likeliest_way_comes_first(tmp_path, source, ways):
    (tmp_path / "train.py").write_text(START + source)
    assert json.loads(subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path)) == ways
