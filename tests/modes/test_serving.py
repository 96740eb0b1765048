"""The model that is loaded or served later is the one that was scored."""

import json
import re
import shlex
import shutil
import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from harness import INTERNVL, QWEN, QWEN_3, SMOLVLM, lines, read_json, refusal, write_lines
from PIL import Image
from safetensors.torch import load_file, save_file
from test_internvl_shipping import exported

from vltune import downloads
from vltune.run import summary

# ----------------------------------------------------------------------------------- the base model


def changed_copy(model, folder):
    """A copy of a checkpoint, with one number in the middle of its weights changed."""
    shutil.copytree(model, folder)
    file = min([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
    is_pickled = file.suffix == ".bin"

    stored = torch.load(file) if is_pickled else load_file(file)
    tensors = {name: tensor.clone() for name, tensor in stored.items()}
    tensors[sorted(tensors)[len(tensors) // 2]].view(-1)[3] += 1

    if is_pickled:
        torch.save(tensors, file)
    else:
        save_file(tensors, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize("mode", ["eval", "export", "check", "train"])
def test_weights_are_refused_on_another_base_unless_that_is_asked_for(script, mode, tmp_path):
    run = script.train(tmp_path / "run", "--max-steps", 1)
    copied = shutil.copytree(run / "weights", tmp_path / "copied")
    flags = ["--mode", mode, "--model", changed_copy(script.model, tmp_path / "other")]
    flags += ["--out", tmp_path / "out"] + ["--data", script.samples] * (mode != "export")
    flags += ["--max-steps", 1] * (mode == "train")
    for init in (run, copied):
        assert "--allow-other-base" in refusal(script.run, *flags, "--init", init)
    script.run(*flags, "--init", run, "--allow-other-base")


def test_a_base_that_has_moved_and_was_saved_again_still_loads(tmp_path):
    run = SMOLVLM.train(tmp_path / "run")
    moved = shutil.copytree(SMOLVLM.model, tmp_path / "moved")
    tensors = {name: t.clone() for name, t in load_file(moved / "model.safetensors").items()}
    (moved / "model.safetensors").unlink()
    torch.save(tensors, moved / "pytorch_model.bin")
    wanted = SMOLVLM.losses(tmp_path / "a", "--init", run)
    assert SMOLVLM.losses(tmp_path / "b", "--init", run, "--model", moved) == wanted


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Put a folder into the Hub's cache as the newest commit of a repository."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def as_commit(source, name, commit):
        repository = tmp_path / "hub" / f"models--org--{name}"
        shutil.copytree(source, repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(commit)
        downloads.snapshot.cache_clear()

    yield as_commit
    downloads.snapshot.cache_clear()


@pytest.mark.parametrize("branch", [(), ("--revision", "main")], ids=["default", "named"])
def test_a_run_keeps_the_commit_that_it_began_with(branch, publish, stopped_after, tmp_path):
    publish(SMOLVLM.model, "model", "a" * 40)
    whole = SMOLVLM.train(tmp_path / "whole", "--model", "org/model")
    with stopped_after(1):
        SMOLVLM.train(tmp_path / "run", "--model", "org/model", *branch)
    wanted = SMOLVLM.losses(tmp_path / "a", "--init", whole)

    publish(changed_copy(SMOLVLM.model, tmp_path / "other"), "model", "b" * 40)
    run = SMOLVLM.train(tmp_path / "run", "--model", "org/model", *branch, "--resume")
    assert SMOLVLM.losses(tmp_path / "b", "--init", run) == wanted
    assert read_json(run / "weights/adapter_config.json")["revision"] == "a" * 40
    assert "other weights" in refusal(SMOLVLM.losses, tmp_path, "--init", run, "--revision", "main")


def test_a_run_keeps_the_commit_of_each_part(publish, stopped_after, tmp_path):
    from test_internvl import small_text_model

    text = small_text_model("llama", tmp_path / "text")
    publish(text, "text", "a" * 40)
    flags = ("--model", INTERNVL.model, "--text-model", "org/text")
    with stopped_after(1):
        INTERNVL.train(tmp_path / "run", *flags)
    publish(changed_copy(text, tmp_path / "other"), "text", "b" * 40)
    run = INTERNVL.train(tmp_path / "run", *flags, "--resume")
    assert read_json(run / "config.json")["text_model"] == "org/text@" + "a" * 40


def test_a_cached_commit_is_found_when_the_network_is_down(publish, monkeypatch):
    def unreachable(*_, **__):
        raise huggingface_hub.utils.httpx.ConnectError("no network")

    publish(SMOLVLM.model, "model", "a" * 40)
    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_tree", unreachable)
    assert downloads.snapshot("org/model", "a" * 40, None, "model").name == "a" * 40
    assert "network" in refusal(downloads.snapshot, "org/model", "b" * 40, None, "model")


def test_a_busy_hub_is_asked_again(monkeypatch):
    statuses = [429, 503]

    def download(name, **_):
        if not statuses:
            return name
        error = OSError()
        error.response = SimpleNamespace(status_code=statuses.pop())
        raise FileNotFoundError from error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(downloads, "RETRY_AFTER", (0, 0))
    assert downloads.snapshot("org/busy", None, None) == Path("org/busy")
    statuses += [429] * 3
    assert "HTTP 429" in refusal(downloads.snapshot, "org/busier", None, None)


def test_the_export_of_a_qlora_run_is_not_quantized_again(tmp_path):
    pytest.importorskip("bitsandbytes")
    run = QWEN_3.train(tmp_path / "run", "--quantize", "4bit", "--max-steps", 1)
    export = exported(QWEN_3, tmp_path / "merged", "--init", run)
    assert "--init" in refusal(QWEN_3.losses, tmp_path, "--model", export, "--quantize", "4bit")
    assert "QLoRA" in (export / "README.md").read_text()


def test_a_checkpoint_with_another_chat_template_does_not_get_smolvlms(tmp_path):
    model = shutil.copytree(SMOLVLM.model, tmp_path / "model")
    (model / "chat_template.jinja").write_text("<|start_of_role|>{{ messages[0].role }}")
    assert "another chat template" in refusal(SMOLVLM.train, tmp_path / "run", "--model", model)


# ------------------------------------------------------------------------------------ the export


def test_an_export_generates_whole_answers_greedily(script, tmp_path):
    if script.contrastive:
        pytest.skip("transformers does not generate with BLIP-2's stage 1")
    run = script.train(tmp_path / "run", "--max-steps", 1)
    export = exported(script, tmp_path / "merged", "--init", run, "--max-new-tokens", 77)
    settings = transformers.GenerationConfig.from_pretrained(export)
    assert (settings.max_new_tokens, settings.do_sample) == (77, False)


def test_an_export_pads_left_and_keeps_box_tokens(tmp_path):
    run = QWEN.train(tmp_path / "run", "--max-steps", 1)
    export = exported(QWEN, tmp_path / "merged", "--init", run)
    ours, base = map(transformers.AutoTokenizer.from_pretrained, (export, QWEN.model))
    box = "<|box_start|>(1,2),(3,4)<|box_end|>"
    ids = ours.encode(f"{box}<|im_end|>")
    assert ids == base.encode(f"{box}<|im_end|>")
    assert (ours.decode(ids, skip_special_tokens=True), ours.padding_side) == (box, "left")


def test_the_client_puts_the_image_where_training_did_though_the_questions_vary(captions, tmp_path):
    rows = [
        {"image": "0.png", "question": f"Is it {n}?\n<image>", "answer": f"{n}"} for n in (1, 2)
    ]
    run = QWEN.train(tmp_path / "run", "--max-steps", 1, data=write_lines(captions, rows))
    card = (exported(QWEN, tmp_path / "merged", "--init", run) / "README.md").read_text()
    assert re.search(r"content = \[\s*.*'YOUR QUESTION'.*\s*image_part", card)


def test_internvls_export_gives_each_image_its_share_of_the_tiles(captions, tmp_path):
    rows = [{"images": ["0.png", f"{n}.png"], "question": "?", "answer": f"{n}"} for n in (1, 2)]
    data = write_lines(captions, rows)
    run = INTERNVL.train(tmp_path / "run", "--max-tiles", 4, "--max-steps", 1, data=data)
    export = exported(INTERNVL, tmp_path / "merged", "--init", run)
    assert read_json(export / "config.json")["max_dynamic_patch"] == 2
    assert INTERNVL.prompter("--model", export).tiles == 4


@pytest.mark.parametrize(
    ("family", "flags", "wanted"),
    [(SMOLVLM, ("--longest-edge", 64), {"size": {"longest_edge": 64}})]
    + [(QWEN, ("--max-pixels", 5000), {"max_pixels": 5000})],
    ids=["smolvlm", "qwen"],
)
def test_the_weights_have_the_whole_vllm_command(family, flags, wanted, tmp_path):
    run = family.train(tmp_path / "run", *flags, "--lora-rank", 20, "--max-steps", 1)
    words = shlex.split(re.search("vllm serve .*", (run / "weights/README.md").read_text())[0])
    value_of = dict(zip(words, words[1:], strict=False))
    assert json.loads(value_of["--mm-processor-kwargs"]).items() >= wanted.items()
    assert json.loads(value_of["--override-generation-config"])["temperature"] == 0
    assert value_of["--max-lora-rank"] == "32"
    assert Path(value_of["--chat-template"].replace("THIS_FOLDER", f"{run}/weights")).exists()


@pytest.mark.parametrize("flag", ["--train-projector", "--lora-vision"])
def test_no_vllm_command_is_offered_for_weights_that_it_would_drop(flag, tmp_path):
    readme = (SMOLVLM.train(tmp_path, flag, "--max-steps", 1) / "weights/README.md").read_text()
    assert "vllm serve" not in readme and "--mode export" in readme


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("label", ["a\x1b[2Jb", "it's\n\\n", "$(echo x)\x85é"])
def test_a_printed_flag_has_no_control_character_and_types_back(label):
    flag = summary.typed("labels", label)
    typed = subprocess.run(["bash", "-c", f"printf %s {flag}"], capture_output=True, check=True)
    assert flag.isprintable() and typed.stdout.decode() == f"--labels{label}"


@contextmanager
def served(export):
    """`transformers serve` on a free port of the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [Path(sys.executable).with_name("transformers"), "serve", export]
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.2)
            yield port
        finally:
            server.kill()


def awkward_images(folder):
    """Four images that a server would see otherwise than training did, if sent as they are."""
    for number, (x, y) in enumerate([(0, 0), (32, 32)]):
        pixels = np.zeros((64, 64, 4), "uint8")
        pixels[y : y + 32, x : x + 32, 3] = 255  # black everywhere, and opaque in one corner
        Image.fromarray(pixels).save(folder / f"{number}.png")
    ramp = np.tile(np.linspace(1000, 3000, 64), (64, 1)).astype("uint16")
    Image.fromarray(ramp).save(folder / "2.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(ramp).save(folder / "3.png", exif=exif)
    return [f"{number}.png" for number in range(4)]


@pytest.mark.parametrize(
    "family", [SMOLVLM, pytest.param(QWEN_3, marks=pytest.mark.slow)], ids=["smolvlm", "qwen3vl"]
)
def test_the_cards_client_gets_the_runs_answers_from_a_server(
    family, tmp_path, monkeypatch, capsys
):
    for package in ("openai", "fastapi", "uvicorn", *["torchvision"] * (family is QWEN_3)):
        pytest.importorskip(package)
    names = awkward_images(tmp_path)
    answers = [f"{word} is what this shows" + ", really" * 4 for word in ("red", "a", "box", "one")]
    rows = [
        {"image": name, "question": "Which mark?\n<image>", "answer": answer}
        for name, answer in zip(names, answers, strict=True)
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    flags = ("--tune", "full", "--train-projector", "--lr", 1e-2, "--max-steps", 80)
    flags += ("--max-new-tokens", 60, "--val-data", data, "--eval-every", 0)
    run = family.train(tmp_path / "run", *flags, data=data)
    assert [line["prediction"] for line in lines(run / "predictions.jsonl")] == answers

    export = exported(family, tmp_path / "merged", "--init", run, "--max-new-tokens", 60)
    card = (export / "README.md").read_text()
    code = textwrap.dedent(re.search(r"(?s)    import base64.*    print\(.*?\n", card)[0])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "localhost,127.0.0.1")
    capsys.readouterr()
    with served(export) as port:
        code = code.replace("THIS_FOLDER", str(export)).replace(
            "localhost:8000", f"127.0.0.1:{port}"
        )
        for name in names:
            shutil.copy(name, "photo.jpg")
            exec(code, {})
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == answers
