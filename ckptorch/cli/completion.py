import click
from click.shell_completion import get_completion_class

from ckptorch.cli import COMPLETE_VARIABLE, cli


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes commands, flags and job names.

    \b
      eval "$(ckptorch completion bash)"      # in ~/.bashrc; likewise for zsh
      ckptorch completion fish | source       # in ~/.config/fish/config.fish
    """
    completer = get_completion_class(shell)
    assert completer
    click.echo(completer(cli, {}, "ckptorch", COMPLETE_VARIABLE).source())
