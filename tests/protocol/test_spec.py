from hypothesis import given
from hypothesis import strategies as st

from headrace.protocol.spec import PromptImage, ReplyFormat, SamplingParams, StreamOptions, StreamSpec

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
    grammar=...,
    reply=st.builds(ReplyFormat, tools=...),
    images=st.lists(st.builds(PromptImage)),
)


FIRST_RELEASE = """{"id":"a","index":0,"fingerprint":"f","created":1.5,"prompt_ids":[1,2],"max_tokens":5,
"sampling":{"seed":3,"temperature":1.0,"top_k":0,"top_p":1.0,"min_p":0.0,"repetition_penalty":1.0,
"presence_penalty":0.0,"frequency_penalty":0.0,"logit_bias":{"7":2.0},"logprobs":null},
"options":{"max_token_latency_ms":30.0,"batch_size":null,"buffer_size":100,"stream_partial_tokens":false,
"include_timing":true,"skip_special_tokens":true},"eos_token_ids":[2],"stop_token_ids":[],"stop":[],
"context_key":"","cache_salt":""}"""


def test_a_record_of_the_first_release_opens():
    sampling = SamplingParams(seed=3, logit_bias={7: 2.0})
    assert StreamSpec.from_json(FIRST_RELEASE) == StreamSpec(
        "a", 0, "f", 1.5, [1, 2], 5, sampling, eos_token_ids=[2]
    )


@given(specs)
def test_a_spec_survives_json(spec):
    assert StreamSpec.from_json(spec.to_json()) == spec
    assert StreamSpec.from_json(spec.to_json().encode()) == spec
