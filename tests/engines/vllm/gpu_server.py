"""The official build, in bfloat16. Only `make test-gpu` runs this."""

import torch

from etude.config.components import SamplerSettings
from etude.config.compose import compose
from etude.engines.embedded.weights import load_weights
from etude.schema.sampling import Decoding
from tests.engines.test_gradients import moved_checkpoint
from tests.engines.vllm.opening import open_policy
from tests.support.projects import REPOSITORY
from tests.support.reference import reply_logprobs, stock_model


@torch.no_grad()
def test_an_adapter_is_sampled_on_cuda_and_the_memory_is_then_free(tmp_path):
    model = compose(REPOSITORY).settings.model.model_copy(update={"device": "cpu"})
    moved_checkpoint(model, tmp_path)
    base = load_weights(model, REPOSITORY)
    free_before, total = torch.cuda.mem_get_info()
    on_gpu, settings = model.model_copy(update={"device": "cuda"}), SamplerSettings.of(name="vllm")
    with open_policy(on_gpu, settings, REPOSITORY, tmp_path) as (chat, sampler):
        prompt = chat.encode(chat.render([{"role": "user", "content": "Tell a story."}]))
        replies = [sampler.submit(prompt, Decoding(1, 1, 32, seed)).result() for seed in range(8)]
    assert torch.cuda.mem_get_info()[0] > free_before - 0.02 * total

    sampled = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    own_gap, base_gap = (
        (torch.cat([reply_logprobs(plain, prompt, r.token_ids) for r in replies]) - sampled)
        .abs()
        .mean()
        for plain in (stock_model(base.folder, tmp_path), base.model)
    )
    assert own_gap < min(0.1, base_gap / 2)
