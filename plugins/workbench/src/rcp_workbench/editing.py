"""`rcp schema` and `rcp completion`: help from the editor and the shell."""

from __future__ import annotations

import json

import click

import rcp

# Click's own scripts put a space after `model.heads=` and `folder/`, where typing should go on.
_BASH = """\
_rcp() {
    local IFS=$'\\n' kind value line=${COMP_LINE:0:COMP_POINT}
    # Bash splits words at = and :, so the line is split again, at spaces alone.
    local -a words
    IFS=' ' read -ra words <<< "$line"
    [[ $line == *' ' ]] && words+=('')
    COMPREPLY=()
    while IFS=, read -r kind value; do
        case $kind in
            dir) compopt -o dirnames ;;
            file) compopt -o default ;;
            plain) [[ ${words[*]: -1} == *=* ]] || COMPREPLY+=("$value") ;;
        esac
    done < <(env COMP_WORDS="${words[*]}" COMP_CWORD=$((${#words[@]} - 1)) \\
        _RCP_COMPLETE=bash_complete "$1" 2>/dev/null)
    [[ ${words[*]: -1} == *=* ]] && compopt -o default
    [[ ${COMPREPLY[0]} == *[=/] ]] && compopt -o nospace
    return 0
}
complete -F _rcp rcp"""

_ZSH = """\
_rcp() {
    local kind value
    compset -P '*=' && { _files; return }
    env COMP_WORDS="${words[*]}" COMP_CWORD=$((CURRENT - 1)) _RCP_COMPLETE=bash_complete \\
        ${words[1]} 2>/dev/null | while IFS=, read -r kind value; do
        case $kind,$value in
            dir,*) _files -/ ;;
            file,*) _files ;;
            plain,*[=/]) compadd -Q -S '' -- "${value// /\\\\ }" ;;
            plain,*) compadd -- "$value" ;;
        esac
    done
}
compdef _rcp rcp"""


@click.command()
def schema() -> None:
    """Print a JSON Schema of recipe files, for editors.

    It covers the plugins installed now. Save it as rcp.schema.json, and start each recipe with the
    line `#:schema ./rcp.schema.json`, as `rcp init` does.
    """
    click.echo(schema_text(), nl=False)


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(ctx: click.Context, shell: str) -> None:
    """Print a script that makes the Tab key complete rcp's commands.

    \b
    bash, in ~/.bashrc:                  eval "$(rcp completion bash)"
    zsh, in ~/.zshrc after compinit:     eval "$(rcp completion zsh)"
    fish, in ~/.config/fish/config.fish: rcp completion fish | source
    """
    from click.shell_completion import FishComplete

    fish = FishComplete(ctx.find_root().command, {}, "rcp", "_RCP_COMPLETE")
    click.echo({"bash": _BASH, "zsh": _ZSH}.get(shell) or fish.source())


def schema_text() -> str:
    return json.dumps(rcp.recipe_schema(), indent=1) + "\n"
