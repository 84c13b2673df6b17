"""Reinforcement learning: teaches a small model to answer a sum with the number alone, in a few minutes.

python examples/reinforce.py [STEPS]

Each step samples from the cluster, takes a GRPO step in torch while that sleeps, and pushes the weights.
"""

import random
import re
import secrets
import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

import headrace

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NUM_SUMS, NUM_SAMPLES = 4, 8  # in a step, and of each sum
SAMPLING = {"temperature": 1, "max_tokens": 10, "logprobs": 0}


def reward(text: str, answer: int) -> float:
    """1 for the answer alone, and less the more words it comes with."""
    words = re.findall(r"\w+", text)
    return 1 / len(words) if str(answer) in words else 0


def loss_of(
    policy: torch.nn.Module, prompt: list[int], group: list[headrace.Result], rewards: torch.Tensor
) -> torch.Tensor:
    def padded(rows: list[list[float]] | list[list[int]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True)

    outputs = padded([each.token_ids for each in group])
    is_token = padded([[1] * len(each.tokens) for each in group])
    sampled = padded([[token["logprob"] for token in each.tokens] for each in group])
    inputs = torch.cat([torch.tensor([prompt] * len(group)), outputs[:, :-1]], 1)
    logits = policy(inputs, logits_to_keep=outputs.shape[1]).logits
    logprobs = logits.log_softmax(2).gather(2, outputs[..., None])[..., 0]
    # The cluster computes in fewer bits than the trainer, which this ratio corrects for.
    ratios = (logprobs - sampled).exp().clamp(max=2)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return -(ratios * advantages[:, None] * is_token).sum() / len(group)


def train(client: headrace.Client, num_steps: int) -> None:
    policy = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    optimizer, draw = torch.optim.Adam(policy.parameters(), lr=2e-5, fused=True), random.Random(0)
    for step in range(num_steps):
        sums = [(draw.randrange(10), draw.randrange(10)) for _ in range(NUM_SUMS)]
        prompts = [client.tokenize(f"Question: What is {a} + {b}?\nAnswer:") for a, b in sums]
        results = client.fan_out(prompts, n=NUM_SAMPLES, seed=1000 * step, **SAMPLING).results()
        groups = [results[start : start + NUM_SAMPLES] for start in range(0, len(results), NUM_SAMPLES)]
        rewards = torch.tensor(
            [[reward(each.text, a + b) for each in group] for group, (a, b) in zip(groups, sums, strict=True)]
        )
        print(
            f"weights {results[0].weight_version:>2}: reward {rewards.mean():.2f}  {results[0].text!r}",
            flush=True,
        )

        client.admin.sleep()
        for prompt, group, own in zip(prompts, groups, rewards, strict=True):
            loss_of(policy, prompt, group, own).backward()
        optimizer.step()
        optimizer.zero_grad()
        client.admin.wake_up()
        client.admin.update_weights((name, each.bfloat16()) for name, each in policy.state_dict().items())


if __name__ == "__main__":
    with headrace.local(MODEL, admin_key=secrets.token_hex(16)) as client:
        train(client, int(sys.argv[1]) if sys.argv[1:] else 15)
