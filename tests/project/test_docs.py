"""The manual's examples run verbatim, except for a tiny encoder."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas

from mmedge.train.methods.magnum import settings
from tests.support.servers import start_server

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S))


def test_the_examples_run(cli, encoder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(settings._PRESETS["edge"], "text_encoder", str(encoder("bert")))
    monkeypatch.setitem(settings._PRESETS["edge"], "epochs", 2)
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.choice(["fine", "gift", "no", "dog", "rush"], 6)) for _ in range(80)]
    frame = pandas.DataFrame({"review": texts, "age": rng.integers(18, 80, 80)})
    frame.assign(recommended=["fine" in text for text in texts]).to_csv("reviews.csv", index=False)
    frame[:9].to_csv("new.csv", index=False)
    lines = [
        shlex.split(line, comments=True)
        for line in read_code_blocks("README.md", "sh").splitlines()
    ]
    *commands, (subcommand, *serve_arguments) = (
        line[1:] for line in lines if line[:1] == ["mmedge"]
    )
    for command in commands:
        cli(*command, *["--seconds", 0] * (command[0] == "profile"))
    assert len(pandas.read_csv("scores.csv")) == 9 and Path("profile.html").is_file()
    namespace = {}
    exec(read_code_blocks("README.md", "python"), namespace)
    (expected,) = namespace["answers"].to_pylist()
    assert subcommand == "serve" and expected["error"] is None
    with start_server(*serve_arguments) as server:
        url, _, body = shlex.split(read_code_blocks("docs/serving.md", "sh").splitlines()[-1])[1:]
        assert server.send_request(url.removeprefix("localhost:8000"), body.encode())[1] == {
            "rows": [expected]
        }
        exec(read_code_blocks("docs/serving.md", "python").replace("8000", str(server.port)), {})
    assert expected["prediction"] in capsys.readouterr().out


def test_every_link_in_the_manual_resolves():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            titles = re.findall(r"^#+ (.*)", (page.parent / (file or page.name)).read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert not anchor or anchor in anchors, (page.name, file, anchor)


def test_the_architecture_page_names_only_existing_paths_and_identifiers():
    names = re.findall(r"`([\w./]+)`", (ROOT / "docs/architecture.md").read_text())
    packages = "kernels", "runtime", "train", "export", "tests"
    files = (file for package in packages for file in (ROOT / package).rglob("*.py"))
    identifiers = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    assert [name for name in names if "/" in name and not (ROOT / name).exists()] == []
    assert {name.split(".")[-1] for name in names if "/" not in name} <= identifiers
