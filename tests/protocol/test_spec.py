from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.spec import SamplingParams, StreamOptions, StreamSpec

numbers = st.floats(allow_nan=False, allow_infinity=False)
token_ids = st.integers(0, 2**32 - 1)
specs = st.builds(
    StreamSpec,
    created=numbers,
    prompt_ids=st.lists(token_ids),
    sampling=st.builds(
        SamplingParams,
        seed=...,
        temperature=numbers,
        top_p=numbers,
        logit_bias=st.dictionaries(token_ids, numbers),
        logprobs=...,
    ),
    options=st.builds(StreamOptions, max_token_latency_ms=numbers, batch_size=..., include_timing=...),
    stop_token_ids=st.lists(token_ids),
    stop=...,
    context_key=...,
    cache_salt=...,
)


@given(specs)
def test_a_spec_survives_json(spec):
    assert StreamSpec.from_json(spec.to_json()) == spec
    assert StreamSpec.from_json(spec.to_json().encode()) == spec
