from contextlib import contextmanager

from etude.engines.vllm.engine import VllmEngine


@contextmanager
def open_policy(model, settings, root, checkpoint):
    with VllmEngine(model, settings, root) as engine:
        yield engine.load(checkpoint)
