"""--kv_cache_dtype=fp8."""

import functools

import pytest
import torch
import transformers
from support import same_bits
from support.dense_models import dense_case
from support.server import serve


class Float8Cache(transformers.DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        keys, values = (x.clamp(-448, 448).to(torch.float8_e4m3fn).float() for x in (keys, values))
        return super().update(keys, values, *args, **kwargs)


def start(**flags):
    case = dense_case("llama_aligned")
    return serve(case.model, adapter_dir=case.adapter_dir, **flags)


@pytest.mark.parametrize("backend", ["tuned", "reference"])
def test_scores_are_those_of_rounded_keys_and_values(backend):
    case = dense_case("llama_aligned")
    requests = case.mixed_batch()
    with start(kv_cache_dtype="fp8", dtype="float32", backend=backend) as server:
        outputs = server.generate(*requests)
    errors, effects = [], []
    for request, output in zip(requests, outputs, strict=True):
        tokens = [*request.token_ids, *output.token_ids]
        model = case.oracle.model(request.adapter_id)
        with torch.no_grad():
            logits = model(input_ids=torch.tensor([tokens]), past_key_values=Float8Cache()).logits
        expected = logits[0].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]]
        errors.append(torch.tensor([*output.prompt_logprobs, *output.logprobs]) - expected)
        effects.append(case.oracle.scores(tokens, request.adapter_id) - expected)
    # A value near a tie may round the other way, so single scores can differ by more.
    assert torch.cat(errors).abs().mean() < 0.1 * torch.cat(effects).abs().mean()


def test_twice_the_tokens_fit():
    def blocks(kv_cache_dtype):
        flags = {"dtype": "bfloat16", "kv_cache_bytes": "1MiB", "kv_cache_dtype": kv_cache_dtype}
        with start(**flags) as server:
            return server.stats().kv_blocks_total

    assert blocks("fp8") // 2 == blocks("auto")


def test_same_bits():
    rounded = functools.partial(start, kv_cache_dtype="fp8", dtype="bfloat16", device="cpu")
    batch = same_bits.batch("everything", "projections")
    with rounded(threads=1) as server:
        expected = same_bits.alone(server, batch)
        tight = same_bits.tight_kv_cache_bytes(server)
    with rounded(threads=2, max_step_tokens=29, kv_cache_bytes=tight, speculate="off") as server:
        assert server.generate(*batch) == expected
        assert server.stats().preemptions > 0
