import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmark.base.errors import UsageError
from benchmark.calls.case_files import read_cases
from benchmark.commands.run.command import Run
from benchmark.models.cases import is_model, model_cases
from benchmark.models.worker.models import load_model, load_turns
from benchmark.process.worker import loading


@pytest.fixture(autouse=True, scope="module")
def nets():
    loading.load(str(Path(__file__).parents[1] / "fixtures" / "nets.py"))


def load(name, dtype="float32", seed=0, **variables):
    return load_model(name, variables, "cpu", dtype, seed)


def test_a_seed_fixes_the_weights_and_the_inputs():
    def answer(seed):
        module, args = load("nets.wide", seed=seed)
        assert not module.training
        return module(*args)

    assert torch.equal(answer(1), answer(1))
    assert not torch.equal(answer(1), answer(2))


def test_the_dtype_applies_to_floats_and_leaves_indices():
    module, (ids,) = load("nets.text", "bfloat16", batch=3)
    assert (ids.dtype, len(ids), module(ids)[0].dtype) == (torch.int64, 3, torch.bfloat16)


def test_a_rotation_has_one_module_and_may_not_change_its_weights():
    (first, (short,)), (second, (long,)) = load_turns("nets.text", [{"length": 2}, {"length": 9}], "cpu", "float32", 0)
    assert first is second and (short.shape[1], long.shape[1]) == (2, 9)
    with pytest.raises(UsageError, match="other weights for each rotated value"):
        load_turns("nets.wide", [{"width": 2}, {"width": 3}], "cpu", "float32", 0)


def test_an_exported_file_runs_with_its_keyword_arguments(tmp_path):
    class Scaled(nn.Linear):
        def forward(self, x, *, scale):
            return super().forward(x) * scale

    original, x, scale, path = Scaled(3, 2), torch.randn(4, 3), torch.randn(2), str(tmp_path / "net.pt2")
    torch.export.save(torch.export.export(original, (x,), {"scale": scale}), path)
    module, args = load(path)
    assert torch.equal(module.train()(*args), original(x, scale=scale))
    with pytest.raises(UsageError, match="export it again in that dtype"):
        load(path, "bfloat16")
    with pytest.raises(UsageError, match="batch cannot be set"):
        load(path, batch=2)


@pytest.mark.parametrize(
    ("name", "variables", "message"),
    [
        ("other.net", {}, "pass --load other.py"),
        ("resnet", {}, "write mine.NAME"),
        ("nets.txet", {}, "did you mean nets.text"),
        ("nets.text", {"size": 3}, "unexpected keyword argument 'size'"),
        ("nets.wide", {"width": -1}, "nets.wide failed: RuntimeError"),
        ("nets.no_pair", {}, r"must return \(module, example_args\), not ReLU"),
        ("absent.pt2", {}, "no such file"),
    ],
)
def test_each_way_to_fail_has_its_line(name, variables, message):
    with pytest.raises(UsageError, match=message):
        load(name, **variables)


def test_without_transformers_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match=r"pip install 'opperf\[transformers\]'"):
        load("hf:some/model")


@pytest.mark.slow
def test_a_text_model_of_transformers_takes_its_sizes_and_never_runs_code_of_its_own(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    config = transformers.RobertaConfig(vocab_size=30, max_position_embeddings=12, **sizes)
    transformers.RobertaModel(config).save_pretrained(tmp_path)
    module, args = load(f"hf:{tmp_path}", batch=3, seq_len=10)
    assert [tuple(output.shape) for output in module(*args)] == [(3, 10, 8), (3, 8)]
    with pytest.raises(UsageError, match="at most 10 tokens, not 11"):
        load(f"hf:{tmp_path}", seq_len=11)

    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(UsageError, match="brings code of its own"):
        load(f"hf:{tmp_path}")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "config", "sizes"),
    [
        ("T5EncoderModel", "T5Config", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 30}),
        ("CanineModel", "CanineConfig", {"num_hash_buckets": 256}),
        ("VideoMAEModel", "VideoMAEConfig", {"image_size": 32, "num_frames": 4}),
    ],
)
@pytest.mark.slow
def test_an_encoder_alone_and_models_of_characters_or_video_run(tmp_path, kind, config, sizes):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    getattr(transformers, kind)(getattr(transformers, config)(**small, **sizes)).save_pretrained(tmp_path)
    module, args = load(f"hf:{tmp_path}")
    assert type(module.model).__name__ == kind and module(*args)[0].shape[::2] == (1, 8)


@pytest.mark.parametrize("name", ["hf:some/model", "net.pt2", "nets.text"])
def test_a_file_of_cases_cannot_name_a_model(name, tmp_path):
    assert is_model(name) and Run(calls=(name,)).named_cases()[0].name == name
    (tmp_path / "cases.txt").write_text(f"{name}\n")
    with pytest.raises(UsageError, match=r"cases\.txt:1"):
        read_cases(tmp_path / "cases.txt")


def test_an_operator_without_arguments_is_not_taken_for_a_model():
    assert not any(map(is_model, ["relu", "aten.relu.default", "linalg.svd", "mine.swish(T([4]))"]))
    with pytest.raises(UsageError, match="models or calls, not both"):
        Run(calls=("nets.text", "relu(T([4]))"))


def test_swept_values_make_cases_and_rotated_ones_turns():
    cases = model_cases(["nets.text"], {"batch": [1, 2]}, {"length": [3, 4]})
    assert [case.text for case in cases] == [f"nets.text [batch={n}, length=3|4]" for n in (1, 2)]
    assert cases[1].turns == [{"batch": 2, "length": 3}, {"batch": 2, "length": 4}]
    assert cases[1].flags == ["--sweep", "batch=2", "--rotate", "length=3,4"]


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation_internal"])
@pytest.mark.slow
def test_a_configuration_that_names_kernels_on_the_hub_is_refused(tmp_path, key):
    pytest.importorskip("transformers")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "text_config": {key: "some/kernels"}}))
    with pytest.raises(UsageError, match="brings code of its own"):
        load(f"hf:{tmp_path}")


def test_a_transformers_that_runs_a_models_code_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", SimpleNamespace(__version__="5.4.2"))
    with pytest.raises(UsageError, match=r"transformers>=5\.5"):
        load("hf:any")
