import os
import signal
from contextlib import contextmanager
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["OMP_NUM_THREADS"] = "1"
here = Path(__file__).resolve().parent
folders = here.parent, here, here / "loop", here / "models", here / "stored_runs"
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))  # for the fork server

import PIL  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from harness import BLIP_1, SCRIPTS, SMOLVLM, write_lines  # noqa: E402
from PIL import Image  # noqa: E402

import common  # noqa: E402
from vltune.run.runlog import RunLog  # noqa: E402

KINDS = {
    "script": lambda s: True,
    "decoder": lambda s: not s.contrastive,
    "chat": lambda s: s.chat,
}


def pytest_addoption(parser):
    parser.addoption(
        "--all", action="store_true", help="each test on every script, and the slow ones"
    )


def pytest_generate_tests(metafunc):
    """A test runs once per script if it takes `script`; `decoder` and `chat` narrow that down."""
    for argument, applies in KINDS.items():
        if argument in metafunc.fixturenames:
            cases = [pytest.param(s, id=name) for name, s in SCRIPTS.items() if applies(s)]
            metafunc.parametrize(argument, cases)


def pytest_collection_modifyitems(config, items):
    """Most such tests are of vltune/, so two unlike scripts stand in for the others."""

    def is_wanted(item):
        given = getattr(item, "callspec", None)
        scripts = [given.params[kind] for kind in KINDS if given and kind in given.params]
        if item.get_closest_marker("slow"):
            return False
        return item.get_closest_marker("every_script") or set(scripts) <= {SMOLVLM, BLIP_1}

    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
        items[:] = filter(is_wanted, items)


def pytest_runtest_setup(item):
    if item.get_closest_marker("reference") and int(PIL.__version__.split(".")[0]) < 13:
        pytest.skip("its numbers are from Pillow 13, and earlier ones resize a little otherwise")


@pytest.fixture
def captions(tmp_path):
    """Eight rows about four images, with answers of different lengths."""
    rows = []
    for i in range(4):
        noise = torch.randint(
            256, (6, 7 + i, 3), generator=torch.Generator().manual_seed(i), dtype=torch.uint8
        )
        Image.fromarray(noise.numpy()).resize((60 + 10 * i, 60)).save(tmp_path / f"{i}.png")
        rows += [
            {"image": f"{i}.png", "caption": text}
            for text in (f"a red circle {i}", f"a box {i}" + " and" * i)
        ]
    return write_lines(tmp_path / "captions.jsonl", rows)


@pytest.fixture
def gradients(monkeypatch):
    """Collects each step's whole gradient, as clipping finds it."""
    seen, clip = [], common.clip

    def spy(flat, parameters, limit):
        seen.append(torch.cat([parameter.grad.flatten().cpu() for parameter in parameters]))
        return clip(flat, parameters, limit)

    monkeypatch.setattr(common, "clip", spy)
    return seen


@pytest.fixture
def stopped_after(monkeypatch):
    """Within `with stopped_after(step)`, a run in this process gets SIGTERM after that step."""

    @contextmanager
    def stopping(step, folder=""):
        note = RunLog.step

        def noted(log, number, **values):
            note(log, number, **values)
            if number == step and log.out.name.endswith(folder):
                signal.raise_signal(signal.SIGTERM)

        with monkeypatch.context() as patches, pytest.raises(SystemExit, match="143"):
            patches.setattr(RunLog, "step", noted)
            yield

    return stopping
