"""The CPU suite's exact comparisons of verl, on every GPU of this machine."""

import pytest

from tests.gpu.models import DEVICE
from tests.verl import test_trainer as exact


@pytest.fixture
def make_job(tiny_model, tmp_path, verl_python):
    def make(**options):
        return exact.job_for(
            tiny_model(), tmp_path / "start", verl_python, device=DEVICE, **options
        )

    return make


@pytest.mark.parametrize(
    ("lora", "offloads"), [(exact.LORA, False), (None, True)], ids=["lora", "full-offloaded"]
)
def test_gradients(make_job, tmp_path, lora, offloads):
    job = make_job(lora=lora, offload_parameters=offloads, offload_optimizer=offloads)
    exact.assert_embedded_gradients(job, tmp_path)


def test_full_weights_in_bfloat16_as_the_presets_train_them(make_job, tmp_path):
    exact.assert_nearly_the_gradient(make_job(lora=None, dtype="auto"), tmp_path)


def test_resuming_and_staying_between_stages(make_job, tmp_path):
    exact.assert_resumes(make_job(lora=None), tmp_path, rounding=1e-6)
