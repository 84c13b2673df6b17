"""Compares a mixture of experts on the cpu back end with the reference.

Rounding can reverse a near-tie between two experts. That changes the row by far more than rounding does, and
every later row of its sequence. So the reference chooses by the scores that the cpu back end had, which are
compared with its own like any result. The chosen experts' weights, and all else, remain the reference's.
"""

import ctypes
from dataclasses import replace
from unittest.mock import patch

import torch
from torch.nn import functional

from headrace.engine.runner import Runner
from headrace.ops.cpu.arguments import RouteOp
from headrace.ops.cpu.device import CpuDevice
from headrace.ops.cpu.program import Buffers
from headrace.ops.reference.experts import route
from tests.engine.driving import REFERENCE, engine_config
from tests.models.parity import forward_in_pieces


def mixture_results(folder, **settings):
    """The cpu back end's, and the reference's."""
    logits, scores = _run_and_record(folder, settings)
    expected_logits, expected_scores = _run_reference(folder, scores)
    return (
        {"logits": logits, "scores": torch.cat(scores)},
        {"logits": expected_logits, "scores": torch.cat(expected_scores)},
    )


def _run_and_record(folder, settings):
    """The logits, and each router's scores in each pass."""
    recorded, forward = [], CpuDevice.forward

    def forward_and_record(device, program, table, batch):
        forward(device, program, table, batch)
        device.synchronize()
        for scores in (op.logits for op in program.structs if isinstance(op, RouteOp)):
            memory = (ctypes.c_float * (batch.num_rows * scores.stride)).from_address(scores.data)
            rows = torch.frombuffer(memory, dtype=torch.float32).view(-1, scores.stride)
            recorded.append(rows[:, : scores.size].clone())

    with patch.object(Buffers, "give_back"):  # no buffer is used again, so the scores outlast the pass
        runner = Runner(folder, engine_config(**settings))
        with patch.object(CpuDevice, "forward", forward_and_record):
            return forward_in_pieces(runner), recorded


def _run_reference(folder, given_scores):
    recorded, runner = [], Runner(folder, engine_config(**REFERENCE))

    def route_alike(x, router, adapters):
        logits = functional.linear(x, router.matrix.view(router.num_experts, -1), router.bias)
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
        shift = given_scores[len(recorded)] - scores
        recorded.append(scores)
        bias = shift if router.choice_bias is None else shift + router.choice_bias
        return route(x, replace(router, choice_bias=bias), adapters)

    with patch("headrace.ops.reference.ops.route", route_alike):
        return forward_in_pieces(runner), recorded
