"""Each model's load, and how many replicas that would fill. The autoscaler follows this."""

from collections import Counter, defaultdict

from headrace.protocol.cluster import ModelLoad, ReplicaStatus
from headrace.protocol.registry import MAIN_MODEL
from headrace.router.dispatcher import Dispatcher

_FULL = 0.8  # the share of its slots, or of its KV cache, at which a replica counts as full
_WAIT_S = 5.0  # how long prompts may queue for prefill


def model_loads(dispatcher: Dispatcher) -> dict[str, ModelLoad]:
    roster, loads = dispatcher.roster, {}
    replicas, backlogs = defaultdict(list), Counter[str]()
    for member in roster.ready():
        replicas[member.status.model].append(member.status)
    for queue in dispatcher.queues.values():
        backlogs[queue.model] += queue.num_tokens
    infos = roster.models()
    for model in {MAIN_MODEL, *infos, *(key for key, each in dispatcher.counts.items() if each.num_open)}:
        counts = dispatcher.counts[model]
        loads[model] = ModelLoad(
            info=infos.get(model),
            queued=counts.num_open - counts.running.total(),
            open=counts.num_open,
            admitted=counts.num_admitted,
            places=roster.num_slots[model],
            demand=demand(replicas[model], counts.num_open, backlogs[model], roster.max_num_seqs(model)),
            keys_in_use=tuple(counts.users),
        )
    return loads


def demand(replicas: list[ReplicaStatus], num_open: int, backlog_tokens: int, max_num_seqs: float) -> float:
    """The number of replicas that the load would fill. `backlog_tokens` wait at the router."""
    by_slots = num_open / (_FULL * max_num_seqs)
    if not replicas:
        return by_slots
    queued = backlog_tokens + sum(each.unread_tokens for each in replicas)
    rate = max(each.prompt_tokens_per_s for each in replicas)
    wanted = backlog_tokens + sum(each.kv_used_tokens + each.waiting_tokens for each in replicas)
    by_cache = wanted / (_FULL * max(each.kv_cache_tokens for each in replicas))
    by_prefill = queued / (_WAIT_S * rate) if rate else 0
    return min(max(by_slots, by_cache, by_prefill), num_open)  # a stream cannot use two replicas
