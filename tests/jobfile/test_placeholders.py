"""A trial's values reach its command as text, whatever they hold."""

import subprocess

import pytest

from ckptorch.jobfile.placeholders import fill_command


@pytest.mark.parametrize("value", ["0.5", "", "a b", 'it\'s "$(touch x)" `touch y` \\ {v};*'])
@pytest.mark.parametrize(
    "word", ["a{v}b", "'a{v}b'", '"a{v}b"', "\"$(printf %s 'a'{v}b)\"", "a\"\"''{v}\\b"]
)
def test_values_reach_the_shell_as_text(tmp_path, word, value):
    command = fill_command(f"v=1; printf '%s|' \"it's\" {word} ${{v}} {{other}}", {"v": value})
    printed = subprocess.check_output(["bash", "-c", command], cwd=tmp_path, text=True)
    assert printed == f"it's|a{value}b|1|{{other}}|"


@pytest.mark.parametrize(
    "command",
    [
        "# it's a comment {v}\nprintf %s {v}",
        "true # one \" or ` \\\nprintf %s '{v}'",
        "a=b#'c'; : $# $'\\''; printf %s $'{v}'",
        "cat <<<'' >/dev/null; : \"$'\" '$'; printf %s {v}",
        ("/bin/sh", "-ec", "printf %s {v}"),
        ("sh", "-c", 'printf %s "$0"', "{v}"),
    ],
)
def test_values_stay_text_in_a_longer_script(tmp_path, command):
    value = "a'\ntouch x; \\n $(touch y)"
    filled = fill_command(command, {"v": value})
    argv = ["bash", "-c", filled] if isinstance(filled, str) else filled
    assert subprocess.check_output(argv, cwd=tmp_path, text=True) == value
