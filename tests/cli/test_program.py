import json
import os
import subprocess
import sys

import pytest

from qrover.cli.main import as_flags, main

FLAGS = {"--terminal", "--one-step", "--continuous", "--decimal", "--cost", "--overwrite", "--tau"}


@pytest.mark.parametrize(
    ("keywords", "flags"),
    [
        (
            "terminal=['sold out', 3], or terminal=\"none\".",
            "--terminal 'sold out' --terminal 3, or --terminal none.",
        ),
        ("the row's one_step=True; it's continuous=False", "the row's --one-step; it's --no-continuous"),
        ('decimal="," or cost=.', "--decimal ',' or --cost."),
        ("use --overwrite (overwrite=True).", "use --overwrite."),
        ("'a cost=5 b', cost=5.csv, x/cost=5 and --search tau=0.1 and copy=True", None),
    ],
)
def test_keywords_become_flags_and_the_users_text_stays(keywords, flags):
    assert as_flags(keywords, FLAGS) == (flags or keywords)


def test_each_command_takes_the_flag_that_its_error_names(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "m.csv", "other.csv":
        (tmp_path / name).write_text("state,action,next_state,probability,reward\na,sell,sold,1,5\n")
    assert main(["solve", "m.csv", "--discount", "1"]) == 2
    assert "declare it: --terminal sold, or --terminal dead-ends" in capsys.readouterr().err
    assert main(["train", "m.csv", "--discount", "1"]) == 2
    assert "or --env-kwargs terminal=" in capsys.readouterr().err
    assert main(["solve", "m.csv", "--discount", "1", "--terminal", "sold", "--out", "run"]) == 0
    capsys.readouterr()
    assert main(["evaluate", "run", "other.csv", "--terminal", "dead-ends", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["values"][0] == {"state": "a", "value": 5}


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("train --gamma 0.9 CartPole-v1", "--gamma is not understood. Use --discount."),
        ("train CartPole-v1 --total-timesteps=9", "Use --steps."),
        ("train CartPole-v1 --learning_starts 9", "Use --warmup-steps."),
        ("train CartPole-v1 --algo ppo", "Use --method."),
        ("train CartPole-v1 --no-filn", "Did you mean '--no-film'?"),
        ("sweep CartPole-v1 --lr 0.1", "Use --learning-rate."),
        ("solve forest --epsilon 0.1", "Use --tolerance, which"),
        ("solve forest --shet x", "Did you mean '--sheet'?"),
        ("fit log.csv --alpha 0.1", "Use --learning-rate."),
        ("evaluate run --n-eval-episodes 5", "Use --episodes."),
        ("bandit 0.1 --random-state 5", "Use --seed."),
        ("export run a.csv --gamma 1", "Choose from --help, --q-values"),
    ],
)
def test_an_unknown_flag_is_answered_with_the_right_one(line, hint, capsys):
    assert main(line.split()) == 2
    assert hint in capsys.readouterr().err


def test_ctrl_c_while_the_program_loads_prints_one_word():
    code = (
        "import signal, sys; from qrover.__main__ import console\n"
        "sys.addaudithook(lambda event, about: event == 'import' and about[0] == 'argparse' "
        "and signal.raise_signal(signal.SIGINT))\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(console())"
    )
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (130, "Stopped.\n")


def test_output_with_few_characters_spells_out_the_others(tmp_path):
    model = tmp_path / "model.csv"
    model.write_text("state,action,next_state,probability,reward\nŁódź,go,Łódź,1,1\n", encoding="utf-8")
    for words, printed in [(["train", "--help"], "\\u03bb"), (["solve", model, "--discount=0"], "\\u0141ód")]:
        env = os.environ | {"PYTHONIOENCODING": "cp1252"}
        output = subprocess.check_output([sys.executable, "-m", "qrover", *words], env=env, timeout=120)
        assert printed in output.decode("cp1252")
