"""The manual's commands. `sh` and `console` blocks run as written, from an installed rcp and
outside the checkout. Every command, in `bash` blocks too, must parse and name real settings."""

import csv
import json
import re
import shlex
import shutil
from itertools import islice
from pathlib import Path

import click
import pytest

import rcp
from harness import ROOT
from rcp._cli import main
from rcp_text.pairs import Corpus

PAGES = {page.stem: page.read_text("utf-8") for page in sorted(ROOT.glob("docs/*.md"))}
README = (ROOT / "README.md").read_text("utf-8")
# These need a clone or a corpus, and have tests of their own.
ELSEWHERE = {"tutorial", "study"}
IN_CI = {"addons", "convert", "data", "recipes", "slurm", "sweeps"}
AFTER_THE_DEMO = {"export", "python"}


def script(page, *languages):
    """Of a console block, the lines after `$ `, without what they print."""
    text = ""
    for language, body in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page):
        if language in languages:
            typed = re.findall(r"(?m)^\$ ((?:.*[\\|]\n)*.*\n)", body)
            text += "".join(typed) if language == "console" else body
    return text


def write_the_readers_files(page, folder):
    for name, body in re.findall(r"(?ms)^```(?:toml|python)\n# (\S+\.\w+)\n(.*?)^```", page):
        (folder / name).write_text(body, "utf-8")
    pairs = list(islice(Corpus.find("train", "demo://grammar:train", "en", "de").pairs(), 2000))
    with open(folder / "pairs.csv", "w", encoding="utf-8-sig", newline="") as sheet:
        csv.writer(sheet, delimiter=";").writerows([("English", "German"), *pairs])
    roles = "user", "assistant"
    chats = ([{"role": r, "content": t} for r, t in zip(roles, p, strict=True)] for p in pairs[:32])
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": c}) + "\n" for c in chats))
    (folder / "corpus").mkdir()
    for name in ("train", "dev"):
        for side, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            (folder / f"corpus/{name}.{side}").write_text("\n".join(lines), "utf-8")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return rcp.run("wmt_big", profile="demo", out=tmp_path_factory.mktemp("demo") / "run").folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in IN_CI else pytest.mark.exhaustive)
        for name, page in PAGES.items()
        if name not in ELSEWHERE and script(page, "sh", "console")
    ],
)
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_a_page_works_as_written(name, source, clone, wheel, empty, request):
    empty.install(wheel if source == "wheel" else f"git+{clone.as_uri()}")
    write_the_readers_files(PAGES[name], empty.work)
    commands = script(PAGES[name], "sh", "console")
    if name in AFTER_THE_DEMO:
        shutil.copytree(request.getfixturevalue("demo"), empty.work / "runs/wmt_big-demo")
    outcome = empty.shell(f"exec 2>&1\n{commands}")
    assert "Traceback" not in outcome.out
    print(outcome.out)


@pytest.mark.parametrize("page", [README, *PAGES.values()], ids=["README", *PAGES])
def test_every_command_parses_and_every_link_leads_somewhere(page, cli):
    write_the_readers_files(page, Path())
    is_run_elsewhere = page in (PAGES[name] for name in ELSEWHERE)
    commands = (
        "" if is_run_elsewhere else script(page, "sh", "console", "bash").replace("\\\n", " ")
    )
    for line in re.findall(r"(?m)(?:^|[|&] +|srun \S+ ) *rcp ((?:'.*?'|[^|<>&\n])+)", commands):
        name, *arguments = shlex.split(line, comments=True)
        context = click.Context(main)
        command = main.get_command(context, name)
        if isinstance(command, click.Group):
            command = command.get_command(click.Context(command, context), arguments.pop(0))
        options, words, _ = command.make_parser(click.Context(command)).parse_args(arguments)
        assert not words or name == "convert", line
        if name == "run" and (ROOT / f"recipes/{options['recipe']}.toml").exists():
            given = {key: value for key, value in options.items() if isinstance(value, str | list)}
            settings = {"launch.use": given.get("launcher", "auto")}
            for key, value in (one.split("=", 1) for one in given.get("overrides", [])):
                settings[key] = value.replace("runs/", "someone/")  # A run here must exist.
            rcp.read_recipe(given["recipe"], profile=given.get("profile"), set=settings)
    home = ROOT if page is README else ROOT / "docs"
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page):
        assert (home / path).exists(), path
        if anchor:
            target = (home / path).read_text("utf-8") if path else page
            titles = re.findall(r"(?m)^#+ (.*)", target)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_manual_stays_short():
    pages = [README, *(page for name, page in PAGES.items() if name != "settings")]
    assert sum(len(page.split()) for page in pages) < 24_000
