"""Encoders on the CPU, against what their ops mean."""

from contextlib import closing

import numpy as np
import pytest

from backends.cpu.encoder import CpuEncoder
from backends.cpu.kernels.isa import supported_isas
from tests.support import chains, meanings


def run(encoder, inputs, threads=2, raise_if_cancelled=lambda: None):
    with closing(CpuEncoder(encoder, supported_isas()[0], threads)) as runner:
        return runner.run(inputs, raise_if_cancelled)


@pytest.mark.parametrize("kind", chains.ENCODER_KINDS)
@pytest.mark.parametrize("rows", [6, 210])
def test_every_op_takes_every_result(kind, rows):
    encoder = chains.encoder_after_each_kind(kind)
    inputs = chains.random_inputs(encoder, rows)
    got = run(encoder, inputs)
    expected = meanings.reference_outputs(encoder, inputs, "int16")
    assert list(got) == list(expected)
    for name in expected:
        # A key that lies between two integers may be rounded the other way.
        np.testing.assert_allclose(got[name], expected[name], atol=5e-3, rtol=1e-3)


def test_bits_depend_on_no_thread_count_or_earlier_run():
    encoder = chains.encoder_after_each_kind("full_attention")
    inputs = chains.random_inputs(encoder, 102)
    alone = run(encoder, inputs, threads=1)
    broken = {name: np.full((210, rows.shape[1]), np.nan, "f") for name, rows in inputs.items()}
    with closing(CpuEncoder(encoder, supported_isas()[0], threads=3)) as runner:
        runner.run(broken, lambda: None)
        later = runner.run(inputs, lambda: None)
    for name in alone:
        np.testing.assert_array_equal(later[name], alone[name])


def test_a_run_can_be_stopped_midway():
    encoder = chains.encoder_after_each_kind("linear")
    answers = iter([True, True, False])

    def raise_if_cancelled():
        if not next(answers):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run(encoder, chains.random_inputs(encoder, 6), raise_if_cancelled=raise_if_cancelled)


def test_inputs_that_do_not_fit_are_refused():
    encoder = chains.encoder_after_each_kind("linear")
    with pytest.raises(ValueError, match="a multiple of 6 rows"):
        run(encoder, chains.random_inputs(encoder, 8))
    with pytest.raises(ValueError, match="angles"):
        run(encoder, {"rows": chains.random_inputs(encoder, 6)["rows"]})
