"""LongRoPE: a sequence of up to `short_context` tokens has one set of rotary factors, a longer one another.

The rotary tables hold the short rows and then the long ones. Every cached key depends on the choice, so a
sequence that outgrows the short context is computed again from its start, under other block hashes.
"""

from headrace.engine.scheduler import Scheduler
from headrace.engine.sequence import Sequence
from headrace.protocol.blocks import long_root_hash


def choose_factors(sequence: Sequence, short_context: int) -> None:
    """Picks a sequence's factors by its present length. `short_context` is 0 for a model with one set."""
    if not short_context or sequence.rotary_shift:
        return
    if len(sequence.token_ids) <= short_context:
        sequence.short_context = short_context
    else:
        sequence.short_context, sequence.rotary_shift = 0, short_context
        sequence.set_root_hash(long_root_hash(sequence.root_hash))


def has_more_to_compute(sequence: Sequence) -> bool:
    """Whether the sequence may go on beyond the short context, where its steps and drafts stop."""
    return 0 < sequence.short_context < sequence.num_prompt_tokens + sequence.max_tokens - 1


def restart(sequence: Sequence, scheduler: Scheduler) -> None:
    """Queues the sequence again with the long factors. It goes first, to take the slot that it frees."""
    scheduler.remove(sequence)
    choose_factors(sequence, sequence.short_context)
    scheduler.waiting.appendleft(sequence)
