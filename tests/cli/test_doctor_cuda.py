import ctypes
from types import SimpleNamespace

import pytest
import torch

from etude.cli.doctor import inventory
from etude.cli.doctor.cuda import check_driver, check_kernels
from etude.cli.doctor.findings import Check
from etude.schema.errors import NotInstalled

CARDS = (70, 75, 80, 86, 89, 90, 100, 103, 120, 121)


def has_kernels(architectures, card):
    try:
        check_kernels("etude", architectures, [card])
    except NotInstalled:
        return False
    return True


@pytest.mark.parametrize("builds", torch.cuda.PYTORCH_RELEASES_CODE_CC.values())
def test_it_agrees_with_torch_on_the_cards_of_each_published_build(builds):
    codes = builds["x86_64"]
    for card in CARDS:
        expected = any(torch.cuda._code_compatible_with_device(card, code) for code in codes)
        assert has_kernels([f"sm_{code}" for code in codes], card) == expected


def test_ptx_runs_on_later_cards_and_a_specific_kernel_on_its_own_alone():
    assert [card for card in CARDS if has_kernels(["compute_100"], card)] == [100, 103, 120, 121]
    assert [card for card in CARDS if has_kernels(["sm_100a"], card)] == [100]


@pytest.mark.parametrize(("package", "status"), [("verl", "ok"), ("vllm", "warn")])
def test_an_older_minor_version_of_the_driver_runs_torch(package, status):
    check_driver(check := Check("driver"), package, "12.10", "12.4")
    assert [finding.status for finding in check.findings] == [status]


def test_a_missing_driver_is_named():
    with pytest.raises(NotInstalled, match=r"no driver .*driver 525 or later"):
        check_driver(Check("driver"), "etude", "12.6", None)


def test_a_driver_that_is_too_old_is_no_fault_of_the_environment(monkeypatch):
    def give_version(pointer):
        pointer._obj.value = 12040
        return 0

    def refuse(_):
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(cuDriverGetVersion=give_version))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", refuse)
    found = inventory._devices()
    assert (found["cuda"], found["driver"]) == ("13.0", "12.4")
    assert "too old" in found["cuda_error"]
