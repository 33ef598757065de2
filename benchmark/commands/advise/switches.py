"""Suggestions that change a setting, for a call or a model."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from benchmark.base.settings import Settings
from benchmark.base.vocabulary import SuggestionKind
from benchmark.calls.cases import Case
from benchmark.commands.advise.messages import Idea, Proposal
from benchmark.models.cases import ModelCase

_EVERYWHERE = "it holds for the whole process"


def switched(case: Case, python: str, settings: Settings, kinds: Collection[SuggestionKind]) -> Iterator[Proposal]:
    """Yield a proposal for each setting that could speed the case up.

    `python` is the case's own code. `kinds` are the settings that could matter to it, beyond the threads.
    """

    def proposal(
        kind: SuggestionKind, text: str, caveat: str | None = None, lowers: bool = False, **changes: Any
    ) -> Proposal:
        return Proposal(case, Idea((kind,), (caveat,) if caveat else (), lowers, tuple(changes.items())), text)

    threads = (settings.threads or 1) if settings.device == "cpu" else 1
    for fewer in sorted({1, threads // 2} - {0, threads}):
        yield proposal(SuggestionKind.THREADS, f"torch.set_num_threads({fewer}); {python}", _EVERYWHERE, threads=fewer)
    if SuggestionKind.DENORMALS in kinds and not settings.flush_denormal:
        caveat = f"numbers below 1e-38 become zero; {_EVERYWHERE}"
        yield proposal(
            SuggestionKind.DENORMALS, f"torch.set_flush_denormal(True); {python}", caveat, flush_denormal=True
        )
    if SuggestionKind.LIBRARY in kinds and "mkldnn" not in (settings.switches or ""):
        yield proposal(
            SuggestionKind.LIBRARY, f"with torch.backends.mkldnn.flags(enabled=False): {python}", switches="mkldnn=off"
        )
    if isinstance(case, ModelCase) and settings.grad_mode != "inference":
        caveat = "its outputs cannot take part in autograd"
        yield proposal(
            SuggestionKind.INFERENCE_MODE, f"with torch.inference_mode(): {python}", caveat, grad_mode="inference"
        )
    if isinstance(case, ModelCase) and settings.dtype == "float32" and not settings.autocast:
        text = f"with torch.autocast({str(settings.device).partition(':')[0]!r}, torch.bfloat16): {python}"
        yield proposal(SuggestionKind.AUTOCAST, text, "products in bfloat16", True, autocast="bfloat16")


def compiled(case: Case, python: str, names: Collection[str]) -> Iterator[Proposal]:
    """Yield the proposals to compile the case. For a call, `names` are those of its inputs in `python`."""
    caveats = ("the first call of each shape compiles",)
    idea = Idea((SuggestionKind.COMPILER,), caveats, changes=(("backend", "inductor"),))
    if not isinstance(case, ModelCase):
        *steps, last = python.split("; ")
        inputs = ", ".join(names)
        lines = ["@torch.compile", f"def f({inputs}):", *(f"    {line}" for line in (*steps, f"return {last}"))]
        yield Proposal(case, idea, "\n".join([*lines, f"f({inputs})"]))
        return
    yield Proposal(case, idea, "model = torch.compile(model)")
    frozen = Idea(idea.kinds, (*caveats, "the weights become constants"), changes=(("backend", "inductor+freezing"),))
    yield Proposal(case, frozen, "model = torch.compile(model)  # start Python with TORCHINDUCTOR_FREEZING=1")
