"""The tasks of hf: language models, and their cases with and without weights."""

from collections import Counter

import pytest
import torch

import benchmark
from benchmark import nd_operations
from benchmark.base.errors import UsageError
from benchmark.calls.worker.state import CallState
from benchmark.models.worker import weightless
from benchmark.models.worker.models import load_turns
from benchmark.models.worker.recording import record_calls

pytestmark = pytest.mark.slow
nd_operations._load_all()

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 100}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}


@pytest.fixture(scope="module")
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def llama(transformers):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES)).eval()


@pytest.fixture(scope="module")
def name(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    llama.save_pretrained(folder)
    return f"hf:{folder}"


def loaded(name, has_weights=True, **variables):
    return load_turns(name, [{"seq_len": 12, **variables}], "cpu", "float32", 0, has_weights)[0]


def test_a_decode_step_gives_the_logits_of_the_next_position_every_time(llama, name):
    (prompt,) = loaded(name, task="prefill")[1]
    step, inputs = loaded(name, task="decode")
    with torch.no_grad():
        expected = llama(torch.cat([prompt, inputs[0]], 1)).logits[:, -1:]
        for _ in range(2):
            torch.testing.assert_close(step(*inputs), expected)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("length", [0, 8])
def test_the_caches_of_transformers_are_rewound(transformers, llama, kind, length):
    is_static = kind == "static"
    cache = transformers.StaticCache(llama.config, max_cache_len=32) if is_static else transformers.DynamicCache()
    tokens = torch.ones(1, 8, dtype=torch.long)

    def step():
        return llama(tokens, past_key_values=cache).logits

    with torch.no_grad():
        if length:
            step()
        state = CallState([step])
        state.learn(step, [])
        for _ in range(3):
            assert cache.get_seq_length() == length
            step()
            state.rewind()


@pytest.mark.parametrize("task", ["body", "loss", "prefill", "decode", "generate"])
def test_the_cases_without_weights_are_those_of_the_real_model(name, task):
    real, listed = (
        Counter(record_calls(*loaded(name, has_weights, task=task), train=task == "loss").calls)
        for has_weights in (True, False)
    )
    assert real == listed and any("linear" in text for text, _ in real)


def test_experts_get_cases_that_run_from_a_configuration_alone(transformers, tmp_path):
    transformers.MixtralConfig(**SIZES).save_pretrained(tmp_path)
    saved = tmp_path / "cases.txt"
    result = benchmark.model(f"hf:{tmp_path}", weights=False, task="prefill", seq_len=12, save_cases=saved)
    (listed,) = result.header["case_lists"]
    assert weightless.EVEN_ROUTING in listed["assumed"] and weightless.EVEN_ROUTING in str(result)
    product = next(case["case"] for case in listed["cases"] if "grouped_mm" in case["case"])
    assert product in saved.read_text()
    assert benchmark.run(product, runs=2, passes="forward").rows[0]["status"] == "ok"


def test_a_function_that_generates_is_split_into_prefill_and_decode(llama):
    generate = llama.generate
    result = benchmark.model(
        lambda prompt: generate(prompt, min_new_tokens=4, max_new_tokens=4), args=(torch.ones(1, 8).long(),), runs=2
    )
    calls = {row["phase"]: row["forward"]["calls"] for row in result.rows if row["op"] == "embedding"}
    assert calls == {"prefill": 1, "decode": 3}
    (summary,) = result.header["models"]
    assert summary["new_tokens"] == 4
    assert summary["first_token_us"] + 3 * summary["per_token_us"] <= summary["wall_range_us"][1]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"task": "decode", "new_tokens": 3}, "goes with --task generate"),
        ({"task": "generate", "seq_len": 2040}, "at most 2048 tokens, not 2056"),
        ({"task": "decoded"}, "did you mean"),
    ],
)
def test_wrong_variables_are_refused(name, variables, message):
    with pytest.raises(UsageError, match=message):
        loaded(name, **variables)
