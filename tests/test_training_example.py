"""Runs the manual's GRPO example as it is written."""

import re
from pathlib import Path
from statistics import mean

import pytest
import torch

from tests.support.models import SMOL

MANUAL = Path(__file__).parents[1] / "docs/training.md"


def differences(rollout, trainer):
    """Yield how far each sampled token's logprob is from the trainer's."""
    for prompt, reply, sampled in zip(*rollout.values(), strict=True):
        with torch.no_grad():
            logits = trainer.model(
                torch.tensor([prompt + reply]), logits_to_keep=len(reply) + 1
            ).logits
        logprobs = (logits[0, :-1] / trainer.args.temperature).log_softmax(-1)
        yield from (logprobs[range(len(reply)), reply] - torch.tensor(sampled)).abs().tolist()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*rollout_func.*experimental")
def test_the_sampler_agrees_with_the_trainer_and_the_reward_rises(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *_, example = re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)
    program = {}
    exec(example.replace(SMOL, smol).removesuffix("trainer.train()\n"), program)
    trainer = program["trainer"]
    assert (trainer.model.dtype, trainer.args.temperature) == (torch.float32, 0.7)
    gaps = []

    def checked_rollout(prompts, trainer):
        rollout = program["rollout"](prompts, trainer)
        gaps.extend(differences(rollout, trainer))
        return rollout

    trainer.rollout_func = checked_rollout
    with program["engine"]:
        trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    print(f"{len(gaps)} tokens differ by {mean(gaps):.5f}, at most {max(gaps):.4f}; {rewards}")
    assert mean(gaps) < 0.002
    assert mean(rewards[-3:]) > mean(rewards[:3]) + 10
