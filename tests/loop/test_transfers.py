"""Uploads, and the memory that batches take on their way from the loading processes."""

import pickle
import time

import pytest
import torch
from harness import SMOLVLM
from torch.overrides import TorchFunctionMode
from torch.utils.data._utils.pin_memory import pin_memory

from vltune import transfers
from vltune.data import dataset, loader
from vltune.options import Options


class Copies(TorchFunctionMode):
    """Notes whether each copy waits, and makes none to a device that is not here."""

    def __init__(self):
        super().__init__()
        self.waits = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.Tensor.to, torch.Tensor.copy_):
            is_hurried = kwargs.get("non_blocking") or any(own is True for own in args)
            self.waits.append(not is_hurried)
            if any(str(own) in ("mps", "cuda:1") for own in args if isinstance(own, str)):
                return args[0]
        return func(*args, **kwargs)


def test_only_an_upload_to_cuda_does_not_wait():
    with Copies() as copies:
        transfers.upload([1], "mps")
        transfers.upload([1], "cuda:1")
    assert copies.waits == [True, False]


@pytest.mark.every_script
def test_on_other_devices_every_copy_waits(script, captions, tmp_path):
    flags = ("--max-steps", 1, "--val-data", captions, "--max-new-tokens", 2)
    with Copies() as copies:
        script.train(tmp_path / "run", *flags, data=captions)
    assert copies.waits and all(copies.waits)


def test_each_image_is_pinned_once_and_leaves_shared_memory(captions, monkeypatch):
    prompter = SMOLVLM.prompter()
    samples, _ = dataset.read_samples(str(captions), prompter.opts, ["train"])
    prompter.opts = prompter.opts.but(mode="eval")
    parcel = pickle.loads(
        pickle.dumps(loader.as_parcel(lambda own: prompter.batch(own, False), samples))
    )

    def pixels(batch):
        holders = [*batch.packs, *batch.prompts, *batch.rows]
        return {picture.pixels.data_ptr() for own in holders for picture in own.pictures}

    arrived = [own.data for own in parcel.tensors()]
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    pinned = pixels(pin_memory(parcel).content)
    assert len(pinned) == 4 and not pinned & {own.data_ptr() for own in arrived}


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("megabytes", "most"), [(0.5, 0), (3.5, 3), (100, 8)])
def test_no_more_batches_wait_than_there_is_room_for(megabytes, most, tmp_path, monkeypatch):
    def prepare(numbers):
        (tmp_path / str(numbers[0])).touch()
        return torch.full((10**6,), numbers[0], dtype=torch.uint8)

    monkeypatch.setattr(loader, "MOST_WAITING", megabytes * 1e6)
    order = [[number] for number in range(20)]
    batches = loader.load(range(20), order, prepare, Options(device="cpu", workers=4))
    assert next(batches)[0] == 0

    for _ in range(200):
        if len(list(tmp_path.iterdir())) > most:
            break
        time.sleep(0.05)
    time.sleep(0.2)
    assert len(list(tmp_path.iterdir())) == 1 + most
    assert [int(batch[0]) for batch in batches] == list(range(1, 20))
