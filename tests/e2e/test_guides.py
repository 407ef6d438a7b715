"""Follows the guides as a reader would: saves their files, runs their commands, and compares what those print.

- A block after "Save this as `NAME`" is a file.
- An `sh` block is run, unless it calls a program in `NOT_RUN`. A guide's blocks share one shell.
- A `text` block after an `sh` block holds lines that it prints, in order. `…` stands for any text, and so does
  each number if the prose between the two blocks says "vary" or "varies".
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from parts import PARTS, SLUICEGATE

HERE = Path(__file__).parent
GUIDES = HERE.parents[1] / "docs/guides"
# test_agents.py runs the coding agents.
FOLLOWED = sorted({path.stem for path in GUIDES.glob("*.md")} - {"install", "coding-agents"})
NOT_RUN = ("docker ", "kubectl ", "helm ")
END_OF_STEP = "--- end of step ---"


@dataclass
class Step:
    commands: str
    expected: list[str] = field(default_factory=list)


def pattern(line: str, numbers_vary: bool) -> str:
    escaped = r"\s+".join(map(re.escape, line.split())).replace("…", ".*")
    return re.sub(r"\d+((,|\\\.)\d+)*", lambda _: r"[\d.,]+", escaped) if numbers_vary else escaped


def waits(commands: str) -> str:
    """Commands that wait for the servers which `commands` start, as a reader's pause between steps does."""
    script = ""
    for server in re.finditer(r"^(sluicegate|nginx) (?:.*--listen (\d+))?.*&$", commands, re.MULTILINE):
        port = server[2] or {"sluicegate": 8080, "nginx": 8088}[server[1]]
        script += f"until curl -fs -o /dev/null http://127.0.0.1:{port}/health; do sleep 0.1; done\n"
    # `/health` passes with one backend up. A gateway checks the others again within 500 ms.
    return script and f"{script}sleep 1\n"


def steps(guide: str) -> list[Step]:
    found: list[Step] = []
    was_run = False
    for prose, kind, body in re.findall(r"(.*?)^```(\w+)\n(.*?)^```$", guide, re.DOTALL | re.MULTILINE):
        is_run = kind == "sh" and not body.startswith(NOT_RUN)
        if file := re.search(r"Save this as `(.+?)`", prose):
            found.append(Step(f"mkdir -p {Path(file[1]).parent}\ncat > {file[1]} <<'END_OF_FILE'\n{body}END_OF_FILE\n"))
        elif is_run:
            found.append(Step(body + waits(body)))
        elif kind == "text" and was_run:
            numbers_vary = bool(re.search(r"\bvar(y|ies)\b", prose))
            found[-1].expected = [pattern(line, numbers_vary) for line in body.splitlines() if line.strip()]
        was_run = is_run
    return found


def follow(guide: list[Step], folder: Path) -> list[str]:
    """What each step printed. The guides use fixed ports, so each has a network namespace of its own."""
    programs, work = folder / "bin", folder / "work"
    programs.mkdir()
    work.mkdir()
    (programs / "sluicegate").symlink_to(Path(SLUICEGATE).resolve())
    # Root may be the only user in the namespace, so nginx must not change to another.
    (programs / "nginx").write_text(f'#!/bin/sh\nexec "{PARTS}/nginx/usr/sbin/nginx" -g "user root;" "$@"\n')
    (programs / "nginx").chmod(0o755)
    script, log = folder / "guide.sh", folder / "guide.log"
    script.write_text("".join(f"{step.commands}echo; echo '{END_OF_STEP}'\n" for step in guide))
    env = {"PATH": f"{programs}:{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(folder)}
    with log.open("w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        shell = subprocess.Popen([HERE / "isolated", "bash", script], cwd=work, env=env, process_group=0, **streams)
    try:
        # The last step waits for all that the guide started, so this also checks that it stops everything.
        shell.wait(timeout=90)
    except subprocess.TimeoutExpired:
        raise TimeoutError(f"the guide did not finish:\n{log.read_text()}") from None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return log.read_text().split(END_OF_STEP)[:-1]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each guide's steps, and a future of what they print. The guides mostly wait, so three run at once."""
    guides = {name: steps((GUIDES / f"{name}.md").read_text()) for name in FOLLOWED}
    with ThreadPoolExecutor(3) as pool:
        yield {name: (it, pool.submit(follow, it, tmp_path_factory.mktemp(name))) for name, it in guides.items()}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_guide_prints_what_it_says(name, runs):
    guide, outputs = runs[name]
    assert any(step.expected for step in guide)
    for step, printed in zip(guide, outputs.result(), strict=True):
        assert "command not found" not in printed
        lines = (line.strip() for line in printed.splitlines())
        for expected in step.expected:
            assert any(re.fullmatch(expected, line) for line in lines), f"{step.commands}\nprinted:\n{printed}"
