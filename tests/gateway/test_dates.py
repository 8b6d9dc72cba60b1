"""A chat template that prints the present."""

import shutil
from datetime import date

import pytest

from etude.config.components import SamplerSettings
from etude.config.settings import ModelSettings
from etude.engines.registry import sampler_of
from etude.schema.sampling import Decoding
from tests.support.stage import embedded


@pytest.fixture
def dated(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ strftime_now('%Y%m%d %H%M%S%f') }}")
    return folder


def prompt_of(site, model):
    attempt = site.attempt(model)
    attempt.chat(max_tokens=1)
    return model.chat.decode(attempt.calls[0].prompt_ids)


def test_every_stage_has_the_same_date(site, dated):
    model = ModelSettings(path=str(dated), device="cpu", max_model_len=64)
    with sampler_of(SamplerSettings.of(cache_mb=4), dated).open(model, Decoding(1, 1, 1)) as load:
        assert {prompt_of(site, load(None)) for _ in range(2)} == {"20260101 120000000000"}


def test_a_served_model_has_the_date_of_each_request(site, dated):
    with embedded(dated) as model:
        began, first, second = date.today(), prompt_of(site, model), prompt_of(site, model)
    assert f"{began:%Y%m%d}" <= first < second
