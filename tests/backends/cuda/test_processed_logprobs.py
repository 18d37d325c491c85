import numpy as np
import pytest

from backends.contract.sampling import SamplingParams
from backends.runtime.sequence_context import SequenceContext
from tests.backends.cuda.test_sampler import BEST, LOGITS, VOCABULARY, sample
from tests.support.processed_logprobs import FILTERS, PROCESSED, processed_logprobs

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bias", [{}, {BEST[0]: -3, 17: 9}], ids=["plain", "biased"])
def test_they_are_those_of_the_draw_under_every_filter(gpu, bias):
    """Each setting runs beside its raw twin, and one prompt token is scored."""
    settings = [*FILTERS, {"top_k": 4500, "min_p": 1e-4}]
    logits = LOGITS.astype(np.float64)
    logits[list(bias)] += list(bias.values())
    asked = {"logprobs": 128, "prompt_logprobs": 0, "probe_ids": tuple(range(VOCABULARY))}
    contexts = [
        SequenceContext(SamplingParams(logit_bias=bias, **each, **mode), key, **asked)
        for key, each in enumerate(settings)
        for mode in ({}, PROCESSED)
    ]
    tokens = sample(gpu, contexts)
    for filters, raw, token in zip(settings, tokens[::2], tokens[1::2], strict=True):
        expected = processed_logprobs(logits, **filters)
        got = dict(token.probed)
        np.testing.assert_allclose(list(got.values()), expected, 1e-5, 1e-4, err_msg=str(filters))
        best = np.argsort(-expected, kind="stable").tolist()
        assert list(token.top) == [(each, got[each]) for each in best[:128]]
        assert (token.id, token.logprob) == (raw.id, got[raw.id])
        assert token.rank == 1 + best.index(token.id)
        assert raw.probed == tokens[0].probed
    scored_raw, scored = sample(gpu, contexts[-2:], sampled=False)
    assert scored == scored_raw
