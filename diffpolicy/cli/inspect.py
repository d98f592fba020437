"""`diffpolicy inspect`"""

import json
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

from diffpolicy.cli.help import command_line
from diffpolicy.data.formats import open_source
from diffpolicy.data.source import episode_numbers
from diffpolicy.inspection import page, terminal
from diffpolicy.inspection.problems import Plan, find_problems, plan_training
from diffpolicy.inspection.summary import as_json
from diffpolicy.inspection.survey import Survey
from diffpolicy.utils.console import say
from diffpolicy.utils.errors import UserError, require
from diffpolicy.utils.files import write_text
from diffpolicy.utils.text import counted, printable

MAX_EPISODES_IN_A_COMMAND = 5000
PLAIN_KEY = re.compile(r"(?!(null|true|false|inf|nan)\Z)[a-z_][\w./-]*", re.ASCII | re.IGNORECASE)


def run(arguments: Sequence[str]) -> None:
    parser = ArgumentParser(
        "diffpolicy inspect", description="Describe a dataset, its problems, and how to train on it."
    )
    parser.add_argument("path", metavar="PATH", help="a dataset in any supported format, or hf://owner/name")
    parser.add_argument("--json", action="store_true", help="print the counts, keys and problems as JSON alone")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with plots and camera frames")
    parser.add_argument("--all", action="store_true", help="check every episode of a large dataset, not a sample")
    options = parser.parse_args(arguments)
    location, target = options.path, options.html and options.html.expanduser()
    if target and target.exists():
        require(target.is_file() and page.is_page(target), f"{target} already exists. Choose another --html file.")

    with redirect_stdout(sys.stderr) if options.json else nullcontext():
        survey = None
        try:
            survey = Survey(open_source(location), options.all)
        except (UserError, OSError) as error:
            problems, obstacle = [str(error)], str(error)
        if survey:
            problems, plan = find_problems(survey), plan_training(survey)
            obstacle, commands = plan.obstacle, _commands(location, survey, plan)
            problems = list(dict.fromkeys(filter(None, [*obstacle.split("\n"), *problems])))
            if not options.json:
                terminal.show(location, survey, problems, commands)
            if target:
                write_text(target, page.render(location, survey, problems, commands))
                say(f"\nPage      {printable(str(target))}")
    if options.json:
        print(json.dumps(as_json(survey, problems), indent=2))
    require(not obstacle, "\n".join(map(printable, obstacle.split("\n"))))


def _commands(location: str, survey: Survey, plan: Plan) -> dict[str, str]:
    """By what each is for."""
    if plan.obstacle:
        return {}
    # The command line reads null as no path, and takes quotes off.
    settings = {"data.path": f"./{location}" if location == "null" or location.startswith(("'", '"')) else location}
    if not survey.action_keys:
        return {"To train on it, with the action's key for KEY": _train(settings | {"data.action_keys": "[KEY]"})}
    keys = {"data.obs_keys": _key_list(plan.obs_keys), "data.action_keys": _key_list(survey.action_keys)}
    left_out = [f"'{printable(key)}'" for key in survey.obs_keys if key not in plan.obs_keys]
    if left_out:
        settings["data.obs_keys"] = keys["data.obs_keys"]
    purpose = "To train on it"
    if plan.bad_episodes:
        good = [n for episode, n in enumerate(episode_numbers(survey.source)) if episode not in plan.bad_episodes]
        broken = counted(len(plan.bad_episodes), "broken episode")
        if len(good) > MAX_EPISODES_IN_A_COMMAND:
            purpose = f"Once you have repaired {broken}, to train on it"
        else:
            settings["data.episodes"] = f"[{','.join(map(str, good))}]"
            left_out.append(broken)
    purpose += f", without {' and '.join(left_out)}" if left_out else ""
    return {purpose: _train(settings), "The same, with the keys spelt out to edit": _train(settings | keys)}


def _train(settings: dict[str, str]) -> str:
    """A character that cannot be shown stands inside single quotes here, and becomes the shell's escape for it."""
    return "".join(
        c if c.isprintable() else "'$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(c)) + "''"
        for c in command_line("train", task="custom", **settings)
    )


def _key_list(keys: Sequence[str]) -> str:
    """In Hydra's grammar, where backslashes are doubled before an interpolation, and again before a quote."""

    def quoted(key: str) -> str:
        key = re.sub(r"(\\*)\$\{", r"\1\1\\${", key)
        return '"' + re.sub(r'(\\*)("|\Z)', lambda m: 2 * m[1] + (m[2] and '\\"'), key) + '"'

    return f"[{','.join(key if PLAIN_KEY.fullmatch(key) else quoted(key) for key in keys)}]"
